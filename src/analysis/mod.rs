//! What the runtime makes of the node.

pub mod fairness;
pub mod selection;
pub mod standing;
pub mod survey;
