//! Tests of `doctor`: the findings that it reports, and whether its remedies cure them.

mod findings;
mod firewalls;
mod host_ports;
mod live_network;
mod platforms;
mod pod_traffic;
mod remedies;
mod restrictions;
mod runtime_traces;
mod services;
mod text_report;
mod traffic_comparison;
