//! The earlier releases of this program, as `scripts/build-released` builds them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Released {
    /// Knows no sources, further networks or variables.
    V0_1_0,
    V0_2_0,
}

impl Released {
    pub const ALL: [Self; 2] = [Self::V0_1_0, Self::V0_2_0];

    pub fn binary(self) -> String {
        let dir = std::env::var("CNI_RELEASES")
            .expect("set CNI_RELEASES to the directory that scripts/build-released prints");
        let version = match self {
            Self::V0_1_0 => "0.1.0",
            Self::V0_2_0 => "0.2.0",
        };
        format!("{dir}/{version}/cni-installer")
    }
}
