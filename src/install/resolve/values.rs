//! Chooses the values that a run's configs are filled in from.

use super::Resolver;
use super::templates::TemplateFiller;
use crate::settings::DEFAULT_CONFLIST_NAME;
use crate::state::{Generation, Rules};
use crate::sys::{Error, ErrorKind, Result, Root, base_name, file};

impl Resolver<'_> {
    /// A run that names no config fills nothing in, so the recorded values still describe the node.
    pub(super) fn choose_variables(&self, generation: &mut Generation) -> Result<TemplateFiller> {
        let settings = self.settings;
        let keeps = if settings.config_files().next().is_some() {
            self.reused()
        } else {
            self.installed()
        };
        let Rules {
            mut var,
            mut vars_file,
            ..
        } = keeps.map(|kept| kept.rules.clone()).unwrap_or_default();
        if settings.config_files().next().is_none() {
            generation.rules = Rules {
                var,
                vars_file,
                ..generation.rules.clone()
            };
            return TemplateFiller::new(&self.node.root, settings.variables.as_ref(), None);
        }

        var = settings.variables.clone().or(var);
        vars_file = settings.vars_file.clone().or(vars_file);
        if var.is_some() || vars_file.is_some() {
            self.check_templates_survive(generation)?;
        }
        let filler = TemplateFiller::new(&self.node.root, var.as_ref(), vars_file.as_ref());
        generation.rules = Rules {
            var,
            vars_file,
            ..generation.rules.clone()
        };
        filler
    }

    fn check_templates_survive(&self, generation: &Generation) -> Result<()> {
        let choice = &self.settings.config;
        let conflist = choice.source.iter().map(|file| {
            (
                file,
                choice.name.clone().unwrap_or(DEFAULT_CONFLIST_NAME.into()),
            )
        });
        for (template, name) in conflist.chain(
            self.settings
                .networks
                .iter()
                .flatten()
                .map(|file| (file, base_name(file))),
        ) {
            let is_template = || {
                file::read(template).is_ok_and(|bytes| bytes.windows(2).any(|pair| pair == b"${"))
            };
            if Root::host().follow(template)
                == self.node.root.entry_path(&generation.conf_dir.join(name))
                && is_template()
            {
                let message = format!(
                    "{} would be overwritten by its own filled-in text",
                    template.display()
                );
                return Err(Error::new(ErrorKind::Settings, message)
                    .remedy("keep the template outside the conf dir"));
            }
        }
        Ok(())
    }
}
