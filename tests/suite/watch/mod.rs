//! Tests of `watch`: its repairs, its inputs, its reports, and how it survives.

mod inputs;
mod limits;
mod repairs;
mod reporting;
mod survival;
