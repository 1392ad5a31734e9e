//! Reads the two directories, the runtime's settings and the pods. Nothing here writes to them.

pub mod binary;
pub mod configs;
pub mod entries;
pub mod look;
pub mod node;
pub mod pods;
pub mod probe;
pub mod runtime;
pub mod surroundings;
