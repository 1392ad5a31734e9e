//! Tests of the trial, which runs a config on a throwaway pod before it is published.

mod ground_truth;
mod harm;
mod real_plugins;
mod regressions;
mod runtimes;
mod verdicts;
