//! Tests of how archives are fetched, verified and unpacked.

mod archives;
mod certificates;
mod credentials;
mod flannel_archives;
mod machine_failures;
mod mirrors;
mod proxies;
mod ranges;
mod sources;
