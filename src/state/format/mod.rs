//! The record and the intent as JSON, in format 1. docs/state.md describes it.
//!
//! Release 0.1.0 must be able to take over, so the format only gains fields, each with a default.
//! Small values of the model, such as `Entry` and `Rules`, are stored as they are.

mod intent;
mod record;

pub use intent::StoredIntent;
pub use record::StoredRecord;
