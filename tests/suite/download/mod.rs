//! Tests of how archives are fetched, verified and unpacked.

mod archives;
mod certificates;
mod credentials;
mod machine_failures;
mod mirrors;
mod proxies;
mod sources;
