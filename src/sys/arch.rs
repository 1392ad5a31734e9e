//! The architectures that upstream builds for, under Go's names.

use strum::{Display, EnumString, VariantNames};

/// A CPU architecture. It prints as Go names it, and also parses from names such as `x86_64`.
#[derive(Clone, Copy, Debug, Display, EnumString, Eq, PartialEq, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Arch {
    #[strum(to_string = "amd64", serialize = "x86_64", serialize = "x86-64")]
    Amd64,
    #[strum(
        to_string = "arm",
        serialize = "armv7l",
        serialize = "armv7",
        serialize = "armv6l",
        serialize = "armhf"
    )]
    Arm,
    #[strum(to_string = "arm64", serialize = "aarch64")]
    Arm64,
    #[strum(to_string = "mips64le", serialize = "mips64el")]
    Mips64le,
    #[strum(to_string = "ppc64le", serialize = "ppc64el")]
    Ppc64le,
    Riscv64,
    S390x,
}

impl Arch {
    /// The architecture of this binary, and so of the plugins that it installs.
    pub const HOST: Self = match std::env::consts::ARCH.as_bytes() {
        b"x86_64" => Self::Amd64,
        b"arm" => Self::Arm,
        b"aarch64" => Self::Arm64,
        b"mips64" => Self::Mips64le,
        b"powerpc64" => Self::Ppc64le,
        b"riscv64" => Self::Riscv64,
        b"s390x" => Self::S390x,
        _ => panic!("upstream builds no CNI plugins for this target"),
    };

    /// Returns the architecture that an ELF header's machine, class and byte order stand for, or
    /// `None` if upstream does not build for it.
    pub fn of_elf(machine: u64, is_64_bit: bool, is_little_endian: bool) -> Option<Self> {
        match (machine, is_64_bit, is_little_endian) {
            (62, true, true) => Some(Self::Amd64),
            (40, false, true) => Some(Self::Arm),
            (183, true, true) => Some(Self::Arm64),
            (8, true, true) => Some(Self::Mips64le),
            (21, true, true) => Some(Self::Ppc64le),
            (243, true, true) => Some(Self::Riscv64),
            (22, true, false) => Some(Self::S390x),
            _ => None,
        }
    }
}

/// The first bytes of every ELF file.
pub const ELF_MAGIC: &[u8] = b"\x7fELF";

/// Returns true if a file that starts with these bytes is an ELF binary or a script.
pub fn is_program(start: &[u8]) -> bool {
    start.starts_with(ELF_MAGIC) || start.starts_with(b"#!")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_uname_prints_gives_the_name_in_a_release() {
        let names =
            ["x86_64", "aarch64", "armv7l"].map(|name| name.parse::<Arch>().unwrap().to_string());
        assert_eq!(names, ["amd64", "arm64", "arm"]);
    }
}
