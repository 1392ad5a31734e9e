//! Where the latest settings stand. This knows nothing of the node but what it is told.

use crate::state::Generation;
use crate::sys::{Error, ErrorKind, Result};

pub struct SettingsProgress {
    stage: SettingsStage,
    past: Milestone,
}

#[derive(Debug, PartialEq)]
enum SettingsStage {
    /// To be applied, now or at the next retry.
    Due {
        /// The generation that was current when they became due.
        basis: Option<u64>,
        rejection: Option<Error>,
    },
    InForce,
    /// They cannot work until they change.
    Rejected(Error),
    /// Another run changed the node first. That stands until the settings change again.
    Overtaken {
        rejection: Option<Error>,
    },
}

/// The furthest that this watcher has ever come.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Milestone {
    JustStarted,
    Reloaded,
    Applied,
}

impl SettingsProgress {
    pub fn new(basis: Option<u64>) -> Self {
        Self {
            stage: SettingsStage::Due {
                basis,
                rejection: None,
            },
            past: Milestone::JustStarted,
        }
    }

    pub fn is_due(&self) -> bool {
        matches!(self.stage, SettingsStage::Due { .. })
    }

    pub fn has_applied(&self) -> bool {
        self.past == Milestone::Applied
    }

    /// Why the latest settings are not in force.
    pub fn rejection(&self) -> Option<&Error> {
        match &self.stage {
            SettingsStage::Due { rejection, .. } | SettingsStage::Overtaken { rejection } => {
                rejection.as_ref()
            }
            SettingsStage::Rejected(error) => Some(error),
            SettingsStage::InForce => None,
        }
    }

    pub fn settings_changed(&mut self, basis: Option<u64>) {
        self.stage = SettingsStage::Due {
            basis,
            rejection: self.rejection().cloned(),
        };
        if self.past == Milestone::JustStarted {
            self.past = Milestone::Reloaded;
        }
    }

    pub fn record_lost(&mut self) {
        if self.is_due() || (self.has_applied() && self.rejection().is_none()) {
            self.stage = SettingsStage::Due {
                basis: None,
                rejection: self.rejection().cloned(),
            };
        }
    }

    /// Returns whether another run has overtaken the settings. A watcher that has never applied its
    /// own yields only to an uninstall, or it could never be ready.
    pub fn record_seen(&mut self, current: &Generation) -> bool {
        let SettingsStage::Due {
            basis: Some(basis),
            rejection,
        } = &self.stage
        else {
            return false;
        };
        let is_overtaken = *basis != current.number && (self.has_applied() || current.is_empty());
        if is_overtaken {
            self.stage = SettingsStage::Overtaken {
                rejection: rejection.clone(),
            };
        }
        is_overtaken
    }

    pub fn applied(&mut self) {
        *self = Self {
            stage: SettingsStage::InForce,
            past: Milestone::Applied,
        };
    }

    /// Keeps trying what may pass. What will not is fatal only at the start, with nothing to fall
    /// back on.
    pub fn failed(&mut self, error: Error, has_fallback: bool) -> Result<()> {
        use ErrorKind::*;

        let may_pass = matches!(
            error.kind,
            Download | DigestMismatch | Unverified | DiskFull | Io | StateDamaged | NetworkInUse
        );
        if !may_pass && !has_fallback && self.past == Milestone::JustStarted {
            return Err(error);
        }

        // These depend on the node too, which may change with no change of ours.
        let depends_on_node = matches!(
            error.kind,
            MissingPlugin
                | InvalidPlugin
                | TrialFailed
                | Regression
                | NotTried
                | Obstructed
                | PermissionDenied
                | ReadOnly
                | Noexec
        );
        self.stage = match self.stage {
            SettingsStage::Due { basis, .. } if may_pass || depends_on_node => SettingsStage::Due {
                basis,
                rejection: Some(error),
            },
            _ => SettingsStage::Rejected(error),
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::DeclaredFile;
    use crate::sys::Digest;

    fn error(kind: ErrorKind) -> Error {
        Error::new(kind, "a cause")
    }

    fn installed(number: u64) -> Generation {
        let mut generation = Generation {
            number,
            ..Generation::default()
        };
        generation.add(
            "bridge",
            DeclaredFile::of_plugin(Digest::of(b"bridge"), crate::cni::Origin::PLUGINS, None),
        );
        generation
    }

    #[test]
    fn bad_settings_are_fatal_only_at_the_start_and_with_no_fallback() {
        assert!(
            SettingsProgress::new(None)
                .failed(error(ErrorKind::InvalidConfig), false)
                .is_err()
        );
        assert!(
            SettingsProgress::new(None)
                .failed(error(ErrorKind::InvalidConfig), true)
                .is_ok()
        );

        let mut progress = SettingsProgress::new(None);
        progress.settings_changed(None);
        progress
            .failed(error(ErrorKind::InvalidConfig), false)
            .unwrap();
        assert_eq!(
            progress.stage,
            SettingsStage::Rejected(error(ErrorKind::InvalidConfig))
        );
    }

    #[test]
    fn what_may_pass_stays_due_and_rejected_until_it_does() {
        let mut progress = SettingsProgress::new(Some(1));
        progress.failed(error(ErrorKind::Download), false).unwrap();
        progress.settings_changed(Some(1));
        assert!(progress.is_due() && progress.rejection().is_some() && !progress.has_applied());
        progress.applied();
        assert!(!progress.is_due() && progress.rejection().is_none() && progress.has_applied());
    }

    #[test]
    fn a_manual_change_overtakes_a_retry_but_not_the_first_settings() {
        let mut progress = SettingsProgress::new(Some(1));
        assert!(!progress.record_seen(&installed(2)));

        progress.applied();
        progress.settings_changed(Some(2));
        progress.failed(error(ErrorKind::Download), false).unwrap();
        assert!(!progress.record_seen(&installed(2)));
        assert!(progress.record_seen(&installed(1)));
        assert!(!progress.is_due() && progress.rejection().is_some());
    }

    #[test]
    fn an_uninstall_overtakes_even_the_first_settings() {
        assert!(SettingsProgress::new(Some(1)).record_seen(&Generation {
            number: 2,
            ..Generation::default()
        }));
    }

    #[test]
    fn a_lost_record_makes_good_settings_due_again_and_bad_ones_not() {
        let mut progress = SettingsProgress::new(Some(1));
        progress.applied();
        progress.record_lost();
        assert!(progress.is_due());

        progress
            .failed(error(ErrorKind::InvalidConfig), false)
            .unwrap();
        progress.record_lost();
        assert!(!progress.is_due());
    }
}
