//! TOUR

mod access;
mod analysis;
mod inspect;
mod netlink;
mod plugin_files;
mod program;
mod read;
mod snapshot;

pub use access::{Node, leads_nowhere};
pub use analysis::{
    Analysis, Chain, ClassifiedConfigs, Classifier, ConfigClass, DetectedRuntime, LibcniSupport,
    LoadedConfigs, NEEDS_LIBCNI_1_2, NetworkConflict, ShadowKind, StaleReason, VXLAN_OVERHEAD,
    WaitReason, any_pod_runs_on, chain_behind_multus, count_pods_on, directory_mismatch,
    fullest_chain, hiding_copy, is_chosen_by_order, lease_dir, leases, libcni_range,
    libcni_support, lost_conf_dir_watch, may_serve_other_containers, network_conflicts,
    places_on_node, running_pods, runtime_chain, select_configs, share_leases, tunnels_in_use,
    with_version_in_use,
};
pub use inspect::{Questions, ask_programs, consult, inspect, inspect_with};
pub use netlink::Netlink;
pub use plugin_files::PluginFiles;
pub use program::{Build, Program, ProgramDefect, ProgramKind, VersionReply};
pub use read::{
    EntryCache, Executable, Observer, ask_versions, check_resources, is_node_network,
    program_defect, read_program_header, stat,
};
pub use snapshot::{
    Attachment, ConfigContent, ConfigFile, CriSwitch, Libcni, LibcniRange, Lookup, NodeChange,
    ProgramResults, RESULTS_DIR, Runtime, RuntimeKind, Runtimes, Snapshot, StoredState,
};
#[cfg(test)]
pub use snapshot::{Disk, FileReads, InstalledRuntime, SocketState, Stat};
