//! A network namespace's links, addresses and default route, as plain values.

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub links: Vec<Link>,
    /// The index of the link that the best default route leaves by.
    pub uplink: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub other_names: Vec<String>,
    /// Such as `bridge` or `vxlan`. A physical link has none.
    pub kind: String,
    pub mtu: u32,
    pub is_up: bool,
    /// The index of the link that a VXLAN sends through, if it names one.
    pub carrier: Option<u32>,
    /// The index of the bridge that it is a port of.
    pub master: Option<u32>,
    pub addresses: Vec<IpNet>,
}

impl Network {
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name || link.other_names.iter().any(|other| other == name))
    }

    pub fn link_at(&self, index: Option<u32>) -> Option<&Link> {
        self.links.iter().find(|link| Some(link.index) == index)
    }
}

impl Link {
    pub fn is_bridge(&self) -> bool {
        self.kind == "bridge"
    }
}
