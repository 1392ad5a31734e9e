//! Tests of the commands that change a node: `install`, `rollback` and `uninstall`.

mod after_a_kill;
mod attached_pods;
mod conflist;
mod crashes;
mod failed_system_calls;
mod failing_disks;
mod first_install;
mod foreign_configs;
mod further_networks;
mod model;
mod only_what_is_declared;
mod plugins_and_status;
mod plugins_only;
mod preview;
mod remove_setting;
mod restricted_hosts;
mod rollback;
mod teardown;
mod uninstall;
mod waiting_configs;
