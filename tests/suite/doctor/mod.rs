//! Tests of `doctor`: the findings that it reports, and whether its remedies cure them.

mod findings;
mod firewalls;
mod live_network;
mod platforms;
mod pod_traffic;
mod remedies;
mod runtime_traces;
mod text_report;
mod traffic_comparison;
