//! Maps what releases 0.1.0 to 0.3.0 left in a state dir to today's model, as it is loaded.
//!
//! A state dir that any release wrote must open whole. That includes one on which an old release
//! took over from a newer one, and mishandled the parts that it did not know. Nothing here
//! writes. `tests/fixtures` has a node for each case.
//!
//! These gaps need no code here, because a default or a rule of today's model covers them:
//!
//! - 0.1.0 does not note how a contest was `observed`, so that text is empty.
//! - 0.1.0 keeps in `first/` the configs that belong in `later/`, and marks each as a `newcomer`.
//!   The mark loads as `BackupKind::Later`.
//! - 0.1.0 drops further networks from the record, and leaves their files in place. Such a file
//!   counts as another program's, and is saved before it is replaced.
//! - 0.2.0 notes only the names of configs that wait for values. They have no `templates`, and
//!   `PendingTemplates::has_only_names` makes the commands ask for their files again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, iter};

use serde::Deserialize;
use serde_json::json;

use super::claim::{BackupKind, FirstOriginals};
use super::declaration::{DOWNLOAD_SETTINGS, DeclaredSettings, Filling, Setter, SettingItem};
use super::entry::Entry;
use super::generation::{DeclaredConfig, Generation, Role};
use super::intent::Intent;
use super::originals::{self, Originals};
use super::record::{Arrival, PathBeforeChange, Record};
use super::saved_file::{self, SavedFile};
use super::{json, save_order};
use crate::sys::any_path::AnyPath;
use crate::sys::{Context, Digest, Result, base_name, is_config_name, parent};

/// The folder of `originals/` in which the old releases keep what a file of ours last displaced.
pub(super) const RETAKEN: &str = "retaken";

/// What a stored record has in place of the pointers to saved files, if an old release wrote it.
pub struct OlderFields {
    pub current: OlderGeneration,
    pub previous: OlderGeneration,
    pub lacks_undo: bool,
}

/// The fields of a stored generation that only the old releases write.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OlderGeneration {
    /// The configs that made way for our first publication, or for our first conflist.
    pub displaced: Vec<AnyPath>,
    /// The configs that were saved already at that time.
    pub retired_earlier: Vec<AnyPath>,
    /// The plugins of others that `remove` took out when this generation came.
    pub removed: Vec<(AnyPath, Entry)>,
    /// The paths whose first original `remove` has taken out, in whichever generation.
    pub kept_away: Vec<AnyPath>,
    /// True if `uninstall --restore` left this generation.
    pub restored: bool,
    /// The plugins for which another installer's copy stood in.
    #[serde(skip)]
    pub yielded: Vec<PathBuf>,
    /// True if the generation has no `last_displaced`.
    #[serde(skip)]
    pub lacks_displaced: bool,
}

/// Returns why an original was saved. 0.1.0 notes no reason, so its originals get a general one.
pub(super) fn saving_reason(noted: Option<String>) -> String {
    noted.unwrap_or("was displaced".into())
}

/// Returns when an original was saved, in Unix seconds, and its place in the order of saving.
///
/// 0.1.0 notes no time, and neither release notes an order. The mtime of the original's
/// `description` stands in for what is missing.
pub(super) fn saving_time_and_order(
    time: Option<u64>,
    order: Option<u64>,
    description: &Path,
) -> Result<(u64, u64)> {
    if let (Some(time), Some(order)) = (time, order) {
        return Ok((time, order));
    }
    let written = fs::metadata(description)
        .and_then(|file| file.modified())
        .doing("inspect", description)?;
    let microseconds = save_order::number_of(written);
    Ok((
        time.unwrap_or(microseconds / 1_000_000),
        order.unwrap_or(microseconds),
    ))
}

/// Returns the record's arrival if it dates the generation with the number `current`.
///
/// 0.1.0 does not know the field, and carries it along unchanged when it changes the generation.
pub(super) fn current_arrival(arrival: Option<Arrival>, current: u64) -> Option<Arrival> {
    arrival.filter(|arrival| arrival.generation == current)
}

/// Returns true if nothing tells whether this intent has been committed already.
///
/// 0.1.0 gives an intent no identity. An equal record is then the only sign of a commit, and it
/// proves nothing, because a change may commit the record that was there before.
pub fn may_be_committed(intent: &Intent, record: Option<&Record>) -> bool {
    intent.id.is_none() && record == Some(&intent.record)
}

/// Returns the descriptions under which an old release may have saved a later version of `path`.
/// Those releases keep one version of each path in a folder.
pub(super) fn descriptions_of(path: &Path, later: &Path, retaken: &Path) -> [PathBuf; 3] {
    [
        saved_file::sole_description(later, path),
        later.join(format!("{}.latest.json", saved_file::stem(path))),
        saved_file::sole_description(retaken, path),
    ]
}

/// Returns the paths where the original is still in place, although `record` says otherwise.
///
/// 0.1.0 carries further networks along in the record, even into a generation that it rolls back
/// to, but it never writes them. And neither 0.1.0 nor 0.2.0 knows `remove`, so either may put a
/// removed plugin's original back and leave the rule in the record.
pub(super) fn originals_still_in_place(
    record: &Record,
    has_ledger: bool,
    firsts: &FirstOriginals,
) -> BTreeSet<PathBuf> {
    let current = &record.current;
    let mut paths: BTreeSet<&PathBuf> = current.displaced.keys().collect();
    paths.retain(|path| current.removes(path));
    // A path with no first original was never written, unless damage has cost us the note of it.
    if has_ledger && firsts.nameless.is_empty() {
        let networks = current
            .due_files()
            .filter(|(_, file)| file.is_further_network());
        paths.extend(networks.map(|(path, _)| path));
    }
    paths.retain(|path| !firsts.by_path.contains_key(*path));
    paths.into_iter().cloned().collect()
}

/// Gives a record of an old release the pointers that `uninstall`, `--prune` and `rollback` follow.
/// Those releases tell them by the folder that a saved file lies in, and by lists in the record.
pub(super) fn add_pointers(
    mut record: Record,
    older: OlderFields,
    originals: &Originals,
) -> Result<Record> {
    let lacks_displaced = older.current.lacks_displaced || older.previous.lacks_displaced;
    let needs_undo = older.lacks_undo && record.previous.is_some();
    if !lacks_displaced && !needs_undo {
        return Ok(record);
    }

    let retaken = entries_in(&originals.retaken)?;
    let generations = iter::once(&mut record.current).chain(&mut record.previous);
    for (generation, older) in generations.zip([&older.current, &older.previous]) {
        if older.lacks_displaced {
            // An original that `remove` took out must not come back in place of our plugin.
            let kept_away = older
                .kept_away
                .iter()
                .map(|AnyPath(path)| (path.clone(), None));
            let displaced = retaken
                .iter()
                .map(|(path, entry)| (path.clone(), Some(entry.clone())));
            generation.displaced = kept_away.chain(displaced).collect();
        }
    }
    if needs_undo {
        record.undo = undo_of(&record, older, retaken, originals)?;
    }
    Ok(record)
}

/// Works out what the last change of an old release took away.
fn undo_of(
    record: &Record,
    older: OlderFields,
    retaken: BTreeMap<PathBuf, Entry>,
    originals: &Originals,
) -> Result<BTreeMap<PathBuf, PathBeforeChange>> {
    let Some(previous) = &record.previous else {
        return Ok(BTreeMap::new());
    };
    let plain = |paths: Vec<AnyPath>| paths.into_iter().map(|AnyPath(path)| path);
    let mut taken: BTreeSet<PathBuf> = plain(older.current.displaced).collect();
    taken.extend(older.previous.yielded);

    // 0.1.0 and 0.2.0 do not note all the configs that our first conflist retired, so every saved
    // config counts, unless it is known to have gone earlier.
    let had_a_conflist = previous.published_conflist().is_some()
        || previous
            .leftovers
            .values()
            .any(|file| file.role == Role::Config);
    let is_first_conflist =
        record.current.published_conflist().is_some() && !had_a_conflist && !previous.is_empty();
    let mut saved = BTreeMap::new();
    if is_first_conflist || older.previous.restored || !taken.is_empty() {
        saved = entries_in(&originals.first)?;
    }
    if older.previous.restored {
        taken.extend(saved.keys().cloned());
    } else {
        saved.extend(retaken);
    }
    if is_first_conflist {
        let earlier: BTreeSet<PathBuf> = plain(older.current.retired_earlier).collect();
        let is_retired_by_it = |path: &&PathBuf| {
            let is_config =
                parent(path) == record.current.conf_dir && is_config_name(&base_name(path));
            is_config && !earlier.contains(*path)
        };
        taken.extend(saved.keys().filter(is_retired_by_it).cloned());
    }

    saved.retain(|path, _| taken.contains(path));
    let removed = older.current.removed.into_iter();
    saved.extend(removed.map(|(AnyPath(path), entry)| (path, entry)));
    let change = |before| PathBeforeChange {
        before: Some(before),
        after: None,
        gave_first_back: false,
        was_missed: false,
    };
    Ok(saved
        .into_iter()
        .map(|(path, entry)| (path, change(entry)))
        .collect())
}

/// Returns what `first/` or `retaken/` holds for each path, without the newcomers in `first/`.
fn entries_in(folder: &Path) -> Result<BTreeMap<PathBuf, Entry>> {
    let mut entries = BTreeMap::new();
    for description in originals::descriptions_in(folder)? {
        if let Some(saved) = json::unless_damaged(SavedFile::read(&description))?
            && (saved.kind == BackupKind::First || folder.ends_with(RETAKEN))
        {
            entries.insert(saved.path, saved.entry);
        }
    }
    Ok(entries)
}

// The rest of this file derives a generation's declaration. The old releases keep none, but most of
// it shows in their rules and files. They note nothing about mirrors, or about who set a rule.

/// The conflist's name and mode where those releases were given none.
const USUAL_NAME: &str = "10-flannel.conflist";
const USUAL_MODE: u32 = 0o600;

impl Record {
    /// Returns the settings that the node remembers, which are none after `uninstall`.
    ///
    /// An earlier release notes no settings for downloads. If it wrote the current generation, they
    /// come from the other generation of the record, so that a node never returns to GitHub or to
    /// unpinned releases unasked.
    pub fn settings_in_force(&self) -> DeclaredSettings {
        let Some(installed) = self.installed() else {
            return DeclaredSettings::default();
        };
        let mut settings = installed.settings();
        if installed.declaration.is_none()
            && let Some(other) = self
                .previous
                .as_ref()
                .and_then(|other| other.declaration.as_ref())
        {
            for name in DOWNLOAD_SETTINGS {
                settings.set(name, other.items(name).to_vec());
            }
        }
        settings
    }
}

impl Generation {
    /// Returns the generation's declaration, or derives one if it has none.
    pub fn settings(&self) -> DeclaredSettings {
        self.declaration.clone().unwrap_or_else(|| {
            let mut settings = DeclaredSettings::default();
            let after = self.waits_for.as_ref().or(self
                .pending_templates
                .as_ref()
                .and_then(|pending| pending.after.as_ref()));
            settings.set(
                "conflist-after",
                items_of(after.map(|file| file.display().to_string())),
            );
            apply_rules(&mut settings, self);
            settings
        })
    }

    /// Returns what `config` was filled in from. If an earlier release may have filled it in, the
    /// result has no template.
    pub fn filling_of(&self, config: &DeclaredConfig) -> Option<Filling> {
        let may_be_filled = self.rules.has_variables() || self.rules.inherits_values;
        config.filling.clone().or_else(|| {
            (self.declaration.is_none() && may_be_filled).then(|| Filling {
                template: None,
                values: self.rules.var.clone().unwrap_or_default(),
            })
        })
    }
}

/// Returns a digest of the settings that show in a generation's rules and files. It is stored with
/// the declaration, because 0.3.0 may change those and carry the declaration along unchanged.
pub(super) fn rules_digest(generation: &Generation) -> Digest {
    Digest::of(json!(visible_settings(generation)).to_string().as_bytes())
}

/// Makes `settings` agree with the rules and files of `generation`, wherever they differ.
pub(super) fn apply_rules(settings: &mut DeclaredSettings, generation: &Generation) {
    for (name, texts) in visible_settings(generation) {
        if settings.texts(name) != texts {
            settings.set(name, items_of(texts));
        }
    }
    if generation.conflist().is_some() {
        settings.set("no-conflist", Vec::new());
    }
}

fn items_of(texts: impl IntoIterator<Item = String>) -> Vec<SettingItem> {
    let item = |text| SettingItem {
        text,
        set_by: Setter::Unknown,
        had_credentials: false,
    };
    texts.into_iter().map(item).collect()
}

/// A config that is declared, whether it is published or waits for its values.
struct ConfigOutline<'a> {
    name: String,
    mode: u32,
    origin: &'a str,
    is_conflist: bool,
}

/// Lists the declared configs of a generation by name. One that waits replaces the published one.
fn declared_configs(generation: &Generation) -> Vec<ConfigOutline<'_>> {
    let pending = generation.pending_templates.as_ref();
    let mut configs = Vec::new();
    for template in pending.iter().flat_map(|pending| &pending.templates) {
        configs.push(ConfigOutline {
            name: template.name.clone(),
            mode: template.mode,
            origin: &template.source,
            is_conflist: template.is_conflist,
        });
    }
    for (path, config) in generation.configs() {
        let name = base_name(path);
        let is_replaced = configs
            .iter()
            .any(|other| other.name == name || (other.is_conflist && config.is_conflist));
        let is_leaving = pending.is_some_and(|pending| pending.leaving.contains(&name));
        if !is_replaced && !is_leaving {
            configs.push(ConfigOutline {
                name,
                mode: generation.files[path].mode,
                origin: &config.origin,
                is_conflist: config.is_conflist,
            });
        }
    }
    configs.sort_by(|one, other| one.name.cmp(&other.name));
    configs
}

/// Returns the texts of each setting that shows in a generation's rules and files.
fn visible_settings(generation: &Generation) -> Vec<(&'static str, Vec<String>)> {
    let (rules, pending) = (&generation.rules, generation.pending_templates.as_ref());
    let mut variables = rules.var.clone().unwrap_or_default();
    for template in pending.iter().flat_map(|pending| &pending.templates) {
        variables.extend(template.values.iter().flat_map(|values| values.var.clone()));
    }
    let vars_file = pending
        .map(|pending| &pending.vars_file)
        .or(rules.vars_file.as_ref());

    let configs = declared_configs(generation);
    let conflist = configs.iter().find(|config| config.is_conflist);
    // Flannel's stock config has no file, and an adopted one has its own place as its origin.
    let has_file = |config: &&ConfigOutline<'_>| {
        let origin = Path::new(config.origin);
        origin.is_absolute() && origin != generation.conf_dir.join(&config.name)
    };
    let networks = configs.iter().filter(|config| !config.is_conflist);
    let mode = conflist.or(configs.first()).map(|config| config.mode);
    let local_plugins = generation.plugins().filter_map(|(path, file)| {
        let local_file = file.plugin()?.local_file.as_ref()?;
        Some(format!("{}={}", base_name(path), local_file.display()))
    });
    let sources = generation
        .sources
        .keys()
        .filter(|origin| origin.is_declared_source_table());

    vec![
        ("only", rules.only.patterns().to_vec()),
        ("skip", rules.skip.patterns().to_vec()),
        ("if-missing", rules.if_missing.patterns().to_vec()),
        ("remove", rules.remove.patterns().to_vec()),
        ("keep-config", rules.keep_config.patterns().to_vec()),
        ("keep-chained", rules.keep_chained.patterns().to_vec()),
        (
            "exclusive",
            Vec::from_iter(rules.exclusive.then(|| "true".into())),
        ),
        (
            "var",
            variables
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect(),
        ),
        (
            "vars-file",
            Vec::from_iter(vars_file.map(|file| file.display().to_string())),
        ),
        ("plugin", local_plugins.collect()),
        ("source", sources.map(ToString::to_string).collect()),
        (
            "conflist",
            Vec::from_iter(conflist.filter(has_file).map(|config| config.origin.into())),
        ),
        (
            "conflist-name",
            Vec::from_iter(
                conflist
                    .map(|config| config.name.clone())
                    .filter(|name| name != USUAL_NAME),
            ),
        ),
        (
            "conflist-mode",
            Vec::from_iter(
                mode.filter(|mode| *mode != USUAL_MODE)
                    .map(|mode| format!("{mode:04o}")),
            ),
        ),
        (
            "network",
            networks.map(|config| config.origin.into()).collect(),
        ),
    ]
}
