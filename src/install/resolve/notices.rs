//! Tells the operator where the settings do less than they seem to: a remembered file that has
//! changed, a value that no config uses, or a conflist that stays live. Also warns where they undo
//! a rollback.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Resolver;
use super::templates::{self, TemplateFiller};
use crate::cni;
use crate::state::{
    DeclaredConfig, DeclaredFile, Filling, Generation, PendingTemplates, Record, Role, Setter,
};
use crate::sys::{
    Error, ErrorKind, Result, Warning, WarningKind, base_name, file, is_list_name, text,
};

impl Resolver<'_> {
    /// Returns every warning of this file for a run that leads to `generation`.
    pub(super) fn notices(&self, generation: &Generation) -> Vec<Warning> {
        let mut warnings = Vec::new();
        for (setting, value, file) in self.changed_sources(generation) {
            let message = format!(
                "{} differs from what is installed, and is read only when a run names it; to apply it, run `cni-installer install --{setting} {}`",
                file.display(),
                text::shell_quote(value)
            );
            warnings.push(Warning::new(WarningKind::SourceChanged, message));
        }
        warnings.extend(self.unused_values(generation));
        warnings.extend(self.name_without_conflist(generation));
        warnings.extend(self.conflist_left_live());
        warnings.extend(self.rollback_undone(generation));
        warnings
    }

    /// Lists the remembered files that now say something else than the record, each after the
    /// setting and the value that would apply it. A file that has gone is no change.
    fn changed_sources(&self, generation: &Generation) -> Vec<(&'static str, String, &Path)> {
        let settings = self.settings;
        let mut changed = Vec::new();
        let conflist = settings.config.source.iter().map(|file| ("conflist", file));
        for (setting, file) in conflist.chain(
            settings
                .networks
                .iter()
                .flatten()
                .map(|file| ("network", file)),
        ) {
            let (name, value) = (base_name(file), file.display().to_string());
            let recorded = self
                .published_file(&name, setting == "conflist")
                .and_then(DeclaredFile::config);
            let is_comparable = settings.provenance.is_remembered(setting, &value)
                && self.pending_templates().is_none()
                && file.is_file();
            if is_comparable && recorded.is_some_and(|config| self.has_changed(config, file)) {
                changed.push((setting, value, file.as_path()));
            }
        }

        // Hashing a plugin is slow, so only a file that was touched since the install is hashed.
        let installed_at = self.record.and_then(Record::current_since).unwrap_or(0);
        for (name, path) in settings.selection.local.iter().flatten() {
            if let Some(installed) = self.remembered_plugin(name, path)
                && path
                    .metadata()
                    .is_ok_and(|found| found.is_file() && found.ctime() + 1 >= installed_at as i64)
                && file::digest(path).is_ok_and(|digest| digest != installed.sha256)
            {
                changed.push(("plugin", format!("{name}={}", path.display()), path));
            }
        }

        if let Some(file) = &settings.vars_file
            && !self.fills_in_templates()
            && let Ok(filler) =
                TemplateFiller::new(&self.node.root, settings.variables.as_ref(), Some(file))
            && generation
                .configs()
                .filter_map(|(_, config)| config.filling.as_ref())
                .any(|filling| filler.has_other_values(&filling.values))
        {
            changed.push(("vars-file", file.display().to_string(), file));
        }
        changed
    }

    /// Returns true if `file` no longer says what `config` was made from.
    fn has_changed(&self, config: &DeclaredConfig, file: &Path) -> bool {
        let Ok(text) = templates::read_config_text(file, "") else {
            return false;
        };
        match self
            .installed()
            .and_then(|installed| installed.filling_of(config))
        {
            Some(Filling {
                template: Some(template),
                ..
            }) => !template.split_whitespace().eq(text.split_whitespace()),
            // The record of an earlier release has no template to compare with.
            Some(_) if text.contains("${") => false,
            _ => !templates::parse_as(&text, "", &base_name(file), config.is_conflist)
                .is_ok_and(|now| now.network == config.network),
        }
    }

    /// Fails if a comma seems to have cut a value in two: a config uses the variable before the
    /// comma, and none uses the one after it. The error leaves out that one's name, which may be
    /// part of a secret.
    pub(super) fn check_commas(&self, generation: &Generation) -> Result<()> {
        let used = used_variables(generation);
        let mut pairs = self.settings.variables_around_commas.iter();
        let Some((name, _)) = pairs.find(|(before, after)| {
            used.contains(before.as_str()) && !used.contains(after.as_str())
        }) else {
            return Ok(());
        };
        let message = format!(
            "a comma ends the value of --var {name}, and what follows it reads as a variable that no config uses"
        );
        Err(Error::new(ErrorKind::Settings, message).remedy(
            "write \\, for a comma in the value, or give the value in a TOML array or the vars file; give another variable its own --var",
        ))
    }

    /// Warns of the variables that this run gives and no config uses.
    fn unused_values(&self, generation: &Generation) -> Option<Warning> {
        let (used, provenance) = (used_variables(generation), &self.settings.provenance);
        let is_unused = |(name, value): &(&String, &String)| {
            !used.contains(name.as_str())
                && !provenance.is_remembered("var", &format!("{name}={value}"))
        };
        let unused = text::list(
            self.settings
                .variables
                .iter()
                .flatten()
                .filter(is_unused)
                .map(|(name, _)| name),
        );
        let message =
            format!("no config uses --var {unused}; a comma before NAME= starts another variable");
        (!unused.is_empty()).then(|| Warning::new(WarningKind::SettingsDropped, message))
    }

    /// Warns that a name or mode alone does not bring a conflist to a node that has none.
    fn name_without_conflist(&self, generation: &Generation) -> Option<Warning> {
        let awaits_conflist = generation
            .pending_templates
            .as_ref()
            .is_some_and(PendingTemplates::may_have_conflist);
        let provenance = &self.settings.provenance;
        let is_ignored = provenance.touches(&["conflist-name", "conflist-mode"])
            && !provenance.touches(&["no-conflist"])
            && generation.conflist().is_none()
            && !awaits_conflist;
        let message = "the conflist's name and mode have no effect, since this node was installed without one; \
                       add --conflist FILE, or --no-conflist=false for flannel's";
        is_ignored.then(|| Warning::new(WarningKind::SettingsDropped, message))
    }

    /// Warns that a settings file brings back what the last rollback undid, since the command does
    /// not show that.
    fn rollback_undone(&self, generation: &Generation) -> Option<Warning> {
        let undone = self.record?.undone_by_rollback()?;
        let (current, declared) = (self.installed()?, generation.settings());
        let is_from_a_file = |name: &&str| {
            let mut items = declared.items(name).iter();
            items.any(|item| matches!(item.set_by, Setter::File(_) | Setter::OutsideFile(_)))
        };
        let (before, undone) = (current.settings(), undone.settings());
        let mut returning = declared.differences(&before);
        returning.retain(|name| is_from_a_file(name) && declared.texts(name) == undone.texts(name));
        let message = format!(
            "the settings file brings back what the last rollback undid: {}; if you did not mean that, correct the file and run this again",
            text::list(&returning)
        );
        (!returning.is_empty()).then(|| Warning::new(WarningKind::SettingsWillReturn, message))
    }

    /// Warns that `--no-conflist` leaves a conflist of ours where the runtime still reads it.
    fn conflist_left_live(&self) -> Option<Warning> {
        if self.settings.config.disabled != Some(true) {
            return None;
        }
        let installed = self.installed()?;
        let left_earlier = installed
            .leftovers
            .iter()
            .filter(|(path, file)| file.role == Role::Config && is_list_name(&base_name(path)));
        let published = installed.published_conflist().map(|(path, _)| path);
        let mut paths = published
            .into_iter()
            .chain(left_earlier.map(|(path, _)| path));
        let path = paths.find(|path| self.node.root.follow(path).exists())?;
        let (path, quoted) = (path.display(), text::shell_quote(path));
        let message = format!(
            "{path} stays live, and is no longer repaired; to be rid of it, run `rm {quoted}`; to manage it again, pass --no-conflist=false"
        );
        Some(Warning::new(WarningKind::ConflistLeft, message))
    }
}

/// Returns the names of the variables that the generation's configs use, published or waiting.
fn used_variables(generation: &Generation) -> BTreeSet<&str> {
    let waiting = generation
        .pending_templates
        .iter()
        .flat_map(|pending| &pending.templates);
    let fillings = generation
        .configs()
        .map(|(_, config)| &config.filling)
        .chain(waiting.clone().map(|template| &template.filling));
    let filled = fillings
        .flatten()
        .flat_map(|filling| filling.values.keys().map(String::as_str));
    filled
        .chain(waiting.flat_map(|template| cni::variables_in(&template.text)))
        .collect()
}
