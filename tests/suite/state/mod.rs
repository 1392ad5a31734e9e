//! Tests of the state dir: older formats, damage, locking, and what must stay out of it.

mod clock_set_back;
mod compatibility;
mod damage_and_locking;
mod older_releases;
mod private_values;
mod saved_files;
