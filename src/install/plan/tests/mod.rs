//! Tests of the planner, on a node that exists only in memory.
//!
//! - `golden/` is the planner's specification. Start there.
//! - `table.rs` checks that each row of the ownership table does what it promises.
//! - `sequences.rs` checks invariants over random histories.

mod golden;
mod sequences;
