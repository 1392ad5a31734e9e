//! CRI-O's settings.

use std::path::Path;

use super::files::{Files, take_directories};
use crate::snapshot::runtime::{Runtime, RuntimeKind};

const SOCKET: &str = "/run/crio/crio.sock";

pub fn read(files: &mut Files<'_>) -> Option<Runtime> {
    let main = Path::new("/etc/crio/crio.conf");
    let mut runtime = files
        .root
        .follow(Path::new(SOCKET))
        .exists()
        .then(|| Runtime::with_defaults(RuntimeKind::CriO, main, SOCKET));
    for file in [main.into()]
        .into_iter()
        .chain(files.expand(Path::new("/etc/crio/crio.conf.d/*")))
    {
        let Some(table) = files.table(&file) else {
            continue;
        };
        let runtime =
            runtime.get_or_insert_with(|| Runtime::with_defaults(RuntimeKind::CriO, &file, SOCKET));
        let Some(network) = table.get("crio").and_then(|crio| crio.get("network")) else {
            continue;
        };
        take_directories(
            runtime,
            &file,
            network,
            &["plugin_dirs", "plugin_dir"],
            "network_dir",
        );
        if let Some(name) = network
            .get("cni_default_network")
            .and_then(toml::Value::as_str)
        {
            runtime.default_network = Some(name.to_owned()).filter(|name| !name.is_empty());
        }
    }
    runtime
}
