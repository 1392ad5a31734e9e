//! Merges the settings of a run with those that the node remembers.
//!
//! 1. A run changes what it names, and keeps the rest.
//! 2. A settings file owns what it set, and unsets it by leaving it out.
//! 3. By flag, some lists grow. A new list in a file or a variable is the whole list, but reading
//!    the same list again keeps what flags have added.
//! 4. With `reuse-settings=false`, what the run does not name goes back to its default, except for
//!    the directories, the releases and the conflist.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::cni::Project;
use crate::settings::{
    FileContent, Layer, Layers, Location, Memory, Provenance, SETTINGS, Setting, Settings,
};
use crate::state::{DOWNLOAD_SETTINGS, DeclaredSettings, Generation, Record, Setter, SettingItem};
use crate::sys::{Globs, Result, Root, Warning, WarningKind, parent, text};

/// The settings that choose each upstream release, including its pin.
const RELEASES: [(Project, &[&str]); 2] = [
    (
        Project::Plugins,
        &["plugins-version", "plugins-archive", "plugins-sha256"],
    ),
    (Project::Flannel, &["flannel-version", "flannel-sha256"]),
];

/// The settings that are in force for a run.
#[derive(Clone)]
pub struct MergedSettings {
    pub settings: Settings,
    /// The same settings, as the node will remember them.
    pub declaration: DeclaredSettings,
    pub warnings: Vec<Warning>,
}

/// The two sides of a merge.
struct Merge<'a> {
    layers: &'a Layers,
    remembered: DeclaredSettings,
    root: Root,
    /// The run's settings file, as the record names it.
    file: Setter,
}

/// Returns the settings in force for a run with these `layers` on the node with this `record`.
/// Fails if the run's own settings are invalid, or contradict the remembered ones.
pub fn merge(layers: &Layers, record: Option<&Record>) -> Result<MergedSettings> {
    let layout = Settings::read(layers)?.layout;
    let root = layout.root.clone();
    let mut merge = Merge {
        layers,
        remembered: record.map(Record::settings_in_force).unwrap_or_default(),
        file: identify_file(&layers.settings_file(), &root),
        root,
    };
    merge.assign_unknown_setters();

    let mut declaration = DeclaredSettings::default();
    for setting in remembered_settings() {
        declaration.set(setting.name, merge.items_in_force(setting));
    }
    let warnings = Vec::from_iter(
        merge
            .empty_file_warning()
            .into_iter()
            .chain(merge.dropped_warning(&declaration)),
    );
    merge.forget_superseded(&mut declaration);

    // Another name for an installed directory is no change, so it is not remembered.
    let recorded_dirs = record
        .and_then(Record::installed)
        .map(Generation::directories);
    let (bin_dir, conf_dir) = layout.directories(recorded_dirs);
    for (name, named, chosen) in [
        ("bin-dir", layout.bin_dir, bin_dir),
        ("conf-dir", layout.conf_dir, conf_dir),
    ] {
        if named.is_some_and(|named| named != chosen) {
            declaration.set(name, merge.remembered.items(name).to_vec());
        }
    }
    Ok(MergedSettings {
        settings: merge.to_settings(&declaration, record)?,
        declaration,
        warnings,
    })
}

fn remembered_settings() -> impl Iterator<Item = &'static Setting> {
    SETTINGS.iter().filter(|setting| setting.memory.is_some())
}

/// Returns true for the conflist's name and mode. Pods might join another network if the conflist
/// were renamed, so a run that merely leaves these out must also name the conflist to reset them.
fn is_name_or_mode(name: &str) -> bool {
    matches!(name, "conflist-name" | "conflist-mode")
}

/// Returns how the record names the settings file at `path`. A file is not the node's own if it
/// lies outside `--root`, or in a volume of a pod, which the kubelet marks with a link `..data`.
fn identify_file(path: &Path, root: &Root) -> Setter {
    let node_path = root.node_path(path);
    let is_within_root = root.is_host() || node_path != path;
    if is_within_root && !parent(path).join("..data").is_symlink() {
        Setter::File(node_path)
    } else {
        Setter::OutsideFile(path.into())
    }
}

impl Merge<'_> {
    fn is_named(&self, name: &str) -> bool {
        self.layers.stated.contains_key(name)
    }

    /// Decides who set the rules of an earlier release, which did not note that.
    ///
    /// They count as the settings file's if that says what to install, and otherwise as flags. A
    /// file that was cut short decides nothing.
    fn assign_unknown_setters(&mut self) {
        if self.layers.file_content == FileContent::Empty {
            return;
        }
        let file_keys = &self.layers.file_keys;
        let says_what_to_install = remembered_settings()
            .filter(|setting| !DOWNLOAD_SETTINGS.contains(&setting.name))
            .any(|setting| file_keys.contains(&setting.name));
        for (name, items) in &mut self.remembered.0 {
            let is_the_files =
                says_what_to_install && (!is_name_or_mode(name) || file_keys.contains(&"conflist"));
            for item in items
                .iter_mut()
                .filter(|item| item.set_by == Setter::Unknown)
            {
                item.set_by = if is_the_files {
                    self.file.clone()
                } else {
                    Setter::Flag
                };
            }
        }
    }

    /// Returns the items that the run itself gives for `setting`.
    fn named_items(&self, setting: &Setting) -> Vec<SettingItem> {
        let mut mirrors = self.layers.declared.mirror.iter().flatten();
        let had_credentials = setting.name == "mirror" && mirrors.any(Location::has_credentials);
        let item = |(text, layer)| SettingItem {
            text,
            had_credentials,
            set_by: match layer {
                Layer::Flag => Setter::Flag,
                Layer::Variable => Setter::Variable,
                Layer::File => self.file.clone(),
            },
        };
        self.layers
            .items(setting, &self.root)
            .into_iter()
            .map(item)
            .collect()
    }

    /// Returns the items of one setting after the merge.
    fn items_in_force(&self, setting: &Setting) -> Vec<SettingItem> {
        let (named, stated) = (
            self.named_items(setting),
            self.layers.stated.get(setting.name),
        );
        let grows = setting.memory == Some(Memory::Grows);
        let replaces = stated.is_some_and(|stated| match stated.layer {
            _ if !grows || stated.clears => true,
            Layer::Flag => false,
            Layer::Variable | Layer::File => !self.is_same_list(setting, &named),
        });
        let is_variable_restated = stated
            .and_then(|stated| stated.lower_layer.as_ref())
            .is_some_and(|lower| lower.layer == Layer::Variable);
        let is_kept = |item: &&SettingItem| {
            let is_restated = is_variable_restated && item.set_by == Setter::Variable;
            !replaces && !is_restated && self.survives(setting, item)
        };
        let mut items = Vec::from_iter(
            self.remembered
                .items(setting.name)
                .iter()
                .filter(is_kept)
                .cloned(),
        );
        if grows {
            // Sorting by key makes the result independent of the order of the runs.
            let by_key =
                BTreeMap::from_iter(named.iter().map(|item| (setting.key_of(&item.text), item)));
            items.retain(|item| !by_key.contains_key(&setting.key_of(&item.text)));
            items.extend(named);
            items.sort_by_cached_key(|item| setting.key_of(&item.text));
        } else {
            items.extend(named);
        }
        items
    }

    /// Returns true if the file or variable that gives the list `named` gave it before too. The
    /// node then has all its items, and no other item from that setter.
    fn is_same_list(&self, setting: &Setting, named: &[SettingItem]) -> bool {
        let remembered = self.remembered.items(setting.name);
        let is_in = |items: &[SettingItem], item: &SettingItem| {
            let key = setting.key_of(&item.text);
            items.iter().any(|other| setting.key_of(&other.text) == key)
        };
        let has_same_setter =
            |item: &&SettingItem| named.iter().any(|new| new.set_by == item.set_by);
        let given_before = Vec::from_iter(remembered.iter().filter(has_same_setter));
        !given_before.is_empty()
            && given_before.iter().all(|item| is_in(named, item))
            && named.iter().all(|item| is_in(remembered, item))
    }

    /// Returns true if a remembered item stays in force although this run does not name it.
    fn survives(&self, setting: &Setting, item: &SettingItem) -> bool {
        let is_this_files = item.set_by == self.file || item.set_by == Setter::Unknown;
        match self.layers.file_content {
            FileContent::Empty if is_this_files => true,
            FileContent::Keys | FileContent::NoKeys if is_this_files => false,
            _ if is_name_or_mode(setting.name) => {
                !self.is_named("conflist") || self.layers.declared.reuse_settings != Some(false)
            }
            _ if setting.memory == Some(Memory::Stays) || item.set_by == Setter::Node => true,
            _ => self.layers.declared.reuse_settings != Some(false),
        }
    }

    /// Unsets the remembered settings that the run's own choices leave no room for.
    fn forget_superseded(&self, declaration: &mut DeclaredSettings) {
        let mut superseded = Vec::new();
        // A release is one choice, so the pin of the old version must not be held against the new.
        for (_, names) in RELEASES {
            let is_another = |name: &&str| {
                self.is_named(name) && declaration.texts(name) != self.remembered.texts(name)
            };
            let mut without_pin = names
                .iter()
                .copied()
                .filter(|name| !name.ends_with("-sha256"));
            if without_pin.any(|name| is_another(&name)) {
                superseded.extend(names);
            }
        }
        if self.is_named("conflist") {
            superseded.push("no-conflist");
        }
        if self.layers.declared.no_conflist == Some(true) {
            superseded.push("conflist");
        }
        for name in superseded.into_iter().filter(|name| !self.is_named(name)) {
            declaration.set(name, Vec::new());
        }

        let declared = &self.layers.declared;
        let is_left_out = |name: &str| {
            [&declared.skip, &declared.remove]
                .into_iter()
                .flatten()
                .any(|globs: &Globs| globs.matches(name))
        };
        let mut plugins = declaration.items("plugin").to_vec();
        plugins.retain(|item| !is_left_out(item.text.split('=').next().unwrap_or_default()));
        declaration.set("plugin", plugins);
        self.stop_sparing_plugins(declaration);
    }

    /// Ends the first install's choice to keep another installer's copy of a plugin, if the run
    /// says what is to become of that plugin. Naming a release says so for all of them, unless that
    /// installer's network is still the node's.
    fn stop_sparing_plugins(&self, declaration: &mut DeclaredSettings) {
        let is_the_nodes = |item: &SettingItem| item.set_by == Setter::Node;
        let is_beside_other = declaration.items("no-conflist").iter().any(is_the_nodes);
        let names_release = self.is_named("plugins-version") || self.is_named("plugins-archive");
        let declared = &self.layers.declared;
        let is_decided = |name: &str| {
            let mut globs = [&declared.skip, &declared.remove].into_iter().flatten();
            (names_release && !is_beside_other)
                || globs.any(|globs| globs.matches(name))
                || declared.plugin.iter().any(|local| local.contains_key(name))
        };
        let mut spared = declaration.items("if-missing").to_vec();
        spared.retain(|item| !is_the_nodes(item) || !is_decided(&item.text));
        declaration.set("if-missing", spared);
    }

    /// Parses the merged declaration. What the run itself gave is not parsed again, so a URL keeps
    /// its credentials.
    fn to_settings(
        &self,
        declaration: &DeclaredSettings,
        record: Option<&Record>,
    ) -> Result<Settings> {
        // The record has the directories, sources and installed releases in full. They stay as they
        // are, with no look at an archive, unless the run names them.
        let mut as_installed = vec!["bin-dir", "conf-dir", "source"];
        let installed = record.and_then(Record::installed);
        for (project, names) in RELEASES {
            let is_installed =
                installed.is_some_and(|installed| installed.sources.contains_key(&project.into()));
            if is_installed && !names.iter().any(|name| self.is_named(name)) {
                as_installed.extend(names);
            }
        }

        let (mut layers, mut provenance) = (self.layers.clone(), Provenance::default());
        for setting in remembered_settings() {
            let (name, texts) = (setting.name, declaration.texts(setting.name));
            if self.is_named(name) || texts != self.remembered.texts(name) {
                provenance.touched.insert(name);
            }
            let mut unnamed = BTreeSet::from_iter(texts.iter().cloned());
            for (text, _) in self.layers.items(setting, &self.root) {
                unnamed.remove(&text);
            }
            if !unnamed.is_empty() {
                provenance.remembered.insert(name, unnamed);
                if !as_installed.contains(&name) {
                    layers.restore(setting, texts)?;
                }
            }
        }
        if declaration.items("source").is_empty() {
            layers.declared.source = Some(BTreeMap::new());
        }
        provenance.has_lost_credentials = declaration
            .items("mirror")
            .iter()
            .any(|item| item.had_credentials);

        Settings::read_merged(&layers, provenance)
    }

    fn empty_file_warning(&self) -> Option<Warning> {
        let message = format!(
            "{} has zero bytes, so it may have been cut short, and unsets nothing; to unset its keys, leave a comment in it",
            self.layers.settings_file().display()
        );
        (self.layers.file_content == FileContent::Empty)
            .then(|| Warning::new(WarningKind::EmptySettingsFile, message))
    }

    /// Warns of what the run unsets by leaving it out, and of the items of a flag's list that a
    /// file or a variable replaces. What the run itself names or clears needs no warning.
    fn dropped_warning(&self, declaration: &DeclaredSettings) -> Option<Warning> {
        let mut dropped = Vec::new();
        for setting in remembered_settings() {
            let (name, stated) = (setting.name, self.layers.stated.get(setting.name));
            let keys = BTreeSet::from_iter(
                declaration
                    .items(name)
                    .iter()
                    .map(|item| setting.key_of(&item.text)),
            );
            let is_dropped_implicitly = |item: &SettingItem| match stated {
                None => true,
                Some(stated) if setting.memory != Some(Memory::Grows) || stated.clears => false,
                Some(stated) => stated.layer == Layer::Flag || item.set_by == Setter::Flag,
            };
            let gone = self.remembered.items(name).iter().filter(|item| {
                is_dropped_implicitly(item) && !keys.contains(&setting.key_of(&item.text))
            });
            let shown = Vec::from_iter(gone.map(|item| {
                if name == "var" {
                    setting.key_of(&item.text)
                } else {
                    item.text.clone()
                }
            }));
            let stays = setting.memory == Some(Memory::Stays) && !is_name_or_mode(name);
            let remark = if stays {
                " (what is installed stays)"
            } else {
                ""
            };
            match shown.join(",").as_str() {
                "" => {}
                "true" => dropped.push(format!("--{name}{remark}")),
                _ if name == "source" => dropped.push(format!("the source {}", text::list(shown))),
                value => dropped.push(format!("--{name} {value}{remark}")),
            }
        }
        let message = format!(
            "this run unsets {}; to keep a setting, give it again",
            text::list(&dropped)
        );
        (!dropped.is_empty()).then(|| Warning::new(WarningKind::SettingsDropped, message))
    }
}
