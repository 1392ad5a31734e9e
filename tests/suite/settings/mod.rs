//! Tests of how flags, variables and the settings file are read and checked.

mod layers;
mod limits;
mod remembered;
