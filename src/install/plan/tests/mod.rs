//! The planner on a node that exists only in memory.
//!
//! - `golden/` is the planner's specification. Start there.
//! - `table.rs` holds the ownership table to its word.
//! - `sequences.rs` checks invariants over random histories.

mod golden;
mod sequences;
mod table;
