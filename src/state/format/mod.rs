//! The record and the intent as JSON, in format 1. docs/state.md describes it.
//!
//! - Release 0.1.0 must be able to take over, so the format only gains fields, each with a default.
//! - The record keeps the fields that it does not know, since a later release may have added them.
//! - The `Stored*` types keep the format apart from the model. Small values, such as `Entry` and
//!   `Rules`, are stored as they are, so a change to one of those is a change of format.
//! - Valid JSON can still be damaged. `into_record` and `into_intent` check it, and say how.
//!
//! Start at `StoredRecord` in `record.rs`. An intent holds the steps of a change, and the record
//! that they lead to.

mod intent;
mod record;

pub use intent::StoredIntent;
pub use record::StoredRecord;
