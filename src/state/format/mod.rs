//! The record and the intent as JSON, in format 1.
//!
//! - The format only gains fields, each with a default. Older records must load, and release 0.3.0
//!   must be able to take the node back.
//! - The record keeps the fields that it does not know, since a later release may have added them.
//! - The `Stored*` types keep the format apart from the model. Small values, such as `Entry` and
//!   `Rules`, are stored as they are, so a change to one of those is a change of format.
//! - Valid JSON can still be damaged. `into_record` and `into_intent` check it, and say what is
//!   wrong.
//!
//! In the record, `intent_id` names the change that committed it, and `arrival` dates a generation.
//! `undo` has the `paths` that the last change touched, each with its entry `before` and `after`,
//! and the numbers of the generations that this change lies `between`. `current` and `previous` are
//! generations, whose paths carry no `--root`:
//!
//! - `number`: counts up. A generation that returns by rollback keeps its number.
//! - `bin_dir`, `conf_dir`, `uid`: where its files are, and who owns them.
//! - `plugins`: by name: `sha256`, `mode`, and `origin`, which is a key of `archives` or else
//!   `file`, with its `source`.
//! - `config`: null, or `name`, `mode`, `source`, `sha256`, the `text` itself, `after` while
//!   publication is put off, and a digest of its `template` if that needed the vars file.
//!   If it had placeholders, `filling` has that `template` itself and its `values`.
//! - `networks`: if there are any, the further configs, each like `config`.
//! - `unfilled`: if set, the `names` of the configs that wait for their `vars_file`;
//!   `has_default_conflist` if flannel's is among them; their `templates`, each with its text and
//!   `values`; the published configs that are `leaving` then; and the file that they come `after`.
//! - `archives`: by project or source: `version`, `arch`, `source`, `source_fingerprint`, `sha256`,
//!   `trust`, and `members` with their digests.
//! - `rules`: `only`, `skip`, `if_missing`, `exclusive`, `keep_config`, `keep_chained`; if set,
//!   `remove`, `var` and `vars_file`; `inherits_values`, if a config that was carried over may hold
//!   such values.
//! - `declaration`: by setting, its items: the `text`, who it was `set_by`, and `had_credentials`
//!   for a URL that lost some. `rules_digest` shows whether 0.3.0 has changed the rules since.
//! - `leftovers`: by path, the `role` and `sha256` of files that we wrote and no longer declare.
//! - `trial`: if there was one: its verdict's `kind` and `remarks`, and any `losses` of a
//!   regression.
//! - `last_displaced`: pairs of a path and what our file there last displaced, which may be null.
//!
//! `older.rs` has the fields that only old releases write.
//!
//! `uninstall` commits a generation with no plugins and no config. A config's text is in the record
//! rather than the store, so that meaning can be compared, and the config repaired, whatever has
//! happened to the store.
//!
//! Start at `StoredRecord` in `record.rs`. `intent.rs` has the intent, which holds the steps of a
//! change and the record that they lead to.

mod intent;
mod record;

pub use intent::StoredIntent;
pub use record::StoredRecord;
