//! Tests of the commands that only report or fetch, and of the flags that all commands share.

mod agreement;
mod check;
mod fetch;
mod flag_variables;
mod guides;
mod history;
mod originals;
mod refused_settings;
mod short_flags;
