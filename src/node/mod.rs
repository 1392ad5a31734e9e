//! Reads the node, and says what its container runtime makes of it.
//!
//! # Ask first, then read
//!
//! Code that decides something about the node, called a *judgement*, never opens a file. It is a
//! function of a [`Snapshot`], and is run several times:
//!
//! 1. A new snapshot knows only what the state dir says. Every other kind of fact has a [`Lookup`]
//!    in it, which is a map that starts out empty.
//! 2. The judgement asks for a fact. The `Lookup` lacks it, so it notes the key as an open question
//!    and returns an error. It never answers "nothing there" for something that was not read.
//! 3. The [`Observer`] throws that result away, reads the noted keys from the real node, and runs
//!    the judgement again. It repeats this until no question about files is open.
//! 4. Some facts take a program to find out, such as the CNI versions that a plugin supports.
//!    [`inspect()`] releases the lock, runs those programs, and goes back to step 3.
//!
//! ```text
//! let configs = inspect(&node, |snapshot| snapshot.load_order(conf_dir));
//!
//! round 1   asks for the paths in conf_dir   the observer lists the directory
//! round 2   asks for each of those configs   the observer reads and parses them
//! round 3   asks for nothing new             its result is returned
//! ```
//!
//! So a command reads only what it uses, a test can fill a snapshot from memory, and
//! [`Snapshot::after`] lets the same judgement see the node as a planned change would leave it. In
//! return, a judgement must have no side effects, and must not panic when a fact is missing.
//!
//! Commands that only look call `inspect`. `install` drives an `Observer` and calls
//! [`ask_programs`] itself, because it takes the lock to write.
//!
//! # The parts
//!
//! | part | job | does I/O |
//! | --- | --- | --- |
//! | `snapshot/` | The facts, as a plain value | no |
//! | `analysis/` | Which runtime runs the pods, and which configs and plugins it uses | no |
//! | `program.rs` | The types that describe one build of a plugin | no |
//! | `read/` | `Observer`, and a reader for each kind of fact | yes |
//! | `inspect.rs` | The whole loop, programs included | yes |
//! | `access.rs` | `Node`, the handle to the real files and the state dir | yes |
//! | `plugin_files.rs` | Finds a plugin's bytes, and makes it callable before installation | yes |
//! | `cri/` | Asks a running runtime over its socket | yes |
//! | `netlink/` | Requests to the kernel about links, routes and nftables | yes |
//!
//! Start with `snapshot/lookup.rs`, then read `read/observer.rs` and `inspect.rs`.
//!
//! # Adding a fact about the node
//!
//! 1. In `snapshot/facts.rs`, add a `Lookup` field to `FileReads`, and list it in
//!    `FileReads::has_questions`. The compiler does not notice if it is missing there.
//! 2. Write its reader in `read/`, and call that from `Observer::read_asked`. If you forget the
//!    call, the question stays open and the loop never ends.
//! 3. Answer it for the unit tests' in-memory node too, in `src/tests/reading.rs`, beside the
//!    other fields of `FileReads`.
//! 4. Ask for it with `snapshot.reads.your_fact.get(&key)`. If it is about a file that a planned
//!    step may change, wrap that in a method in `snapshot/queries.rs` that looks at the steps
//!    first.
//!
//! A fact that takes a program to find out goes into [`ProgramResults`] instead. List it in both
//! methods there that go through every field, and answer it in `ask_programs` and in the in-memory
//! node. A slow probe that only one feature needs stays in that feature, behind [`Questions`].
//!
//! # Adding a container runtime
//!
//! A distribution that embeds containerd at fixed paths needs only its settings file and its socket
//! in `read/runtime/containerd.rs`. For a runtime of a new kind:
//!
//! 1. In `snapshot/runtime.rs`, add a variant to [`RuntimeKind`], with its name for messages. The
//!    compiler then asks for its case in the three methods of `RuntimeKind`.
//! 2. In the same file, check the rules that compare kinds, which the compiler does not point out:
//!    `calls_loopback` and `picks_by_name` in `Runtime::with_defaults`, `Runtime::calls_check` and
//!    `Runtime::passes_host_ports`.
//! 3. Add a file to `read/runtime/` that turns its settings into a [`Runtime`], as `crio.rs` does,
//!    and call it from `read` in `read/runtime/mod.rs`. If it speaks CRI, add its name to
//!    `cri/messages.rs`, unless a connection to its socket would start it.
//! 4. In `read/pods.rs`, let `runtime_of_namespace` recognise its pods by the names of their
//!    network namespaces, or add its cache directory if it has its own.
//! 5. If it chooses among configs in a new way, add that to `analysis/selection.rs`. If it can be
//!    asked for its release, use that in `analysis/libcni.rs`. A runtime that runs beside
//!    Kubernetes, as Nomad does, also needs a case in `analysis/runtime.rs`.
//! 6. Check the places outside this folder that name a kind, which `git grep RuntimeKind::` finds.
//!    `doctor/` lists the runtimes that its report compares, and has advice for particular kinds.
//!    `teardown_of` in `analysis/pods.rs` says which config it passes to DEL.
//! 7. Give the in-memory node in `src/tests/` its settings file and its socket, test the reading of
//!    its settings in `tests/`, and name it in `docs/` wherever cri-dockerd is named.

mod access;
mod analysis;
mod cri;
mod inspect;
mod netlink;
mod plugin_files;
mod program;
mod read;
mod snapshot;

// The real node, and direct reads of it that bypass the snapshot.
pub use access::{Node, leads_nowhere};
pub use netlink::Netlink;
pub use read::{EntryCache, is_node_network, stat};

// The ask-then-read loop.
pub use inspect::{Questions, ask_programs, inspect, inspect_with, inspect_without_state};
pub use read::Observer;
pub use snapshot::{Lookup, NodeChange, ProgramResults, Snapshot, StoredState};

// What the runtime makes of a snapshot. Most questions start here.
pub use analysis::{Analysis, WaitReason};

// The container runtime.
pub use analysis::{DetectedRuntime, Readiness, RuntimeSource, RuntimeSummary, runtime_release};
pub use read::runtime_program;
pub use snapshot::{CriSwitch, Runtime, RuntimeKind, Runtimes, SocketState};

// The runtime's directories.
pub use analysis::{dangling_link, directory_mismatch, lost_conf_dir_watch, unusual_owner};

// The runtime's libcni, and the CNI versions that it can run.
pub use analysis::{
    LibcniSupport, NEEDS_LIBCNI_1_2, libcni_range, libcni_support, with_version_in_use,
};
pub use snapshot::{Libcni, LibcniRange};

// Config files, and which of them the runtime loads.
pub use analysis::{LoadedConfigs, is_chosen_by_order, select_configs};
pub use snapshot::{ConfigContent, ConfigFile};

// The relation of other configs to ours.
pub use analysis::{ClassifiedConfigs, Classifier, ConfigClass, ShadowKind, StaleReason};

// The chain of plugins that a config runs.
pub use analysis::{
    Chain, chain_behind_multus, chain_with_all_drop_ins, find_plugin, hiding_copy, runtime_chain,
};

// Plugins as programs: finding, checking and running them.
pub use plugin_files::PluginFiles;
pub use program::{Build, Program, ProgramDefect, ProgramKind, VersionReply};
pub use read::{Executable, ask_versions, check_resources, program_defect, read_program_header};

// Pods and their leases.
pub use analysis::{
    PodGroup, RangeUsage, Teardown, any_pod_runs_on, leases, may_serve_other_containers,
    running_pods, share_leases,
};
pub use snapshot::{Attachment, PortMapping, RESULTS_DIR};

// What is wrong with a chain, including its conflicts with the node's network.
pub use analysis::{ChainCheck, ChainProblem, ChainProblems, PluginDepth, PluginFault};
pub use analysis::{NetworkConflict, TakenAddress, VXLAN_OVERHEAD, tunnels_in_use};

// The raw facts, with which unit tests fill a snapshot from memory.
#[cfg(test)]
pub use snapshot::{Disk, FileReads, Stat};
