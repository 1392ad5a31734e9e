//! Reads the two directories, the runtime's settings and the pods. Nothing here writes to them.

pub mod binary;
pub mod directory;
pub mod pods;
pub mod probe;
pub mod runtime;
