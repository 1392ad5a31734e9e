//! A state machine that tracks whether the latest settings are still to be applied, in force, or
//! given up. It does no I/O, and knows of the node only what the `Applier` tells it.

use crate::state::Generation;
use crate::sys::{Error, ErrorKind, Result};

/// How far the latest settings have come, and whether this watcher has ever applied any.
pub struct SettingsProgress {
    stage: SettingsStage,
    milestone: Milestone,
}

/// The state of the latest settings.
#[derive(Debug, PartialEq)]
enum SettingsStage {
    /// The settings are to be applied, at once or at the next retry.
    Due {
        /// The number of the generation that was current when the settings became due, or `None` if
        /// there was no record.
        base_generation: Option<u64>,
        /// Why the last attempt failed, even if it was for earlier settings.
        rejection: Option<Error>,
    },
    /// The settings have been applied.
    InForce,
    /// The settings cannot work, and are not tried again until they change.
    Rejected(Error),
    /// Another run changed the node first. Its change stands until the settings change again.
    Overtaken { rejection: Option<Error> },
}

/// The furthest that this watcher has ever come.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Milestone {
    /// The watcher still has the settings that it started with, and has not applied them.
    JustStarted,
    /// The settings have changed since the start, but none have been applied.
    Reloaded,
    /// Settings have been applied at least once.
    Applied,
}

impl SettingsProgress {
    /// Starts with the settings due. `base_generation` is the number of the current generation.
    pub fn new(base_generation: Option<u64>) -> Self {
        Self {
            stage: SettingsStage::Due {
                base_generation,
                rejection: None,
            },
            milestone: Milestone::JustStarted,
        }
    }

    /// Returns true if the settings are to be applied, at once or at the next retry.
    pub fn is_due(&self) -> bool {
        matches!(self.stage, SettingsStage::Due { .. })
    }

    /// Returns true if this watcher has ever applied settings, even if not the latest.
    pub fn has_applied(&self) -> bool {
        self.milestone == Milestone::Applied
    }

    /// Returns the error that keeps the latest settings from being in force, if there is one.
    pub fn rejection(&self) -> Option<&Error> {
        match &self.stage {
            SettingsStage::Due { rejection, .. } | SettingsStage::Overtaken { rejection } => {
                rejection.as_ref()
            }
            SettingsStage::Rejected(error) => Some(error),
            SettingsStage::InForce => None,
        }
    }

    /// Makes the settings due again, starting from the generation `base_generation`. An earlier
    /// rejection is still reported until an attempt succeeds or fails anew.
    pub fn settings_changed(&mut self, base_generation: Option<u64>) {
        self.stage = SettingsStage::Due {
            base_generation,
            rejection: self.rejection().cloned(),
        };
        if self.milestone == Milestone::JustStarted {
            self.milestone = Milestone::Reloaded;
        }
    }

    /// Makes the settings due again, since the node's record is gone and must be rebuilt from them.
    /// Rejected settings stay rejected, unless a retry of them is due anyway.
    pub fn record_lost(&mut self) {
        let were_accepted = self.has_applied() && self.rejection().is_none();
        if self.is_due() || were_accepted {
            self.stage = SettingsStage::Due {
                base_generation: None,
                rejection: self.rejection().cloned(),
            };
        }
    }

    /// Gives up on due settings if another run has changed the generation since they became due,
    /// and returns true if so.
    ///
    /// A watcher that has never applied its own settings yields only to an uninstall. Otherwise it
    /// could never become ready.
    pub fn yield_if_overtaken(&mut self, current: &Generation) -> bool {
        let SettingsStage::Due {
            base_generation: Some(base_generation),
            rejection,
        } = &self.stage
        else {
            return false;
        };
        let may_yield = self.has_applied() || current.is_empty();
        let is_overtaken = *base_generation != current.number && may_yield;
        if is_overtaken {
            self.stage = SettingsStage::Overtaken {
                rejection: rejection.clone(),
            };
        }
        is_overtaken
    }

    pub fn mark_applied(&mut self) {
        *self = Self {
            stage: SettingsStage::InForce,
            milestone: Milestone::Applied,
        };
    }

    /// Records a failed attempt. The settings stay due if the error may go away by itself or
    /// depends on the node, and are rejected otherwise.
    ///
    /// Returns the error, which ends the watcher, only if all of these hold: the error is not
    /// transient, the settings are those that the watcher started with and were never applied, and
    /// there is nothing to fall back on.
    pub fn mark_failed(&mut self, error: Error, has_fallback: bool) -> Result<()> {
        use ErrorKind::*;

        let is_transient = matches!(
            error.kind,
            Download | DigestMismatch | Unverified | DiskFull | Io | StateDamaged | NetworkInUse
        );
        let is_fatal = !is_transient && !has_fallback && self.milestone == Milestone::JustStarted;
        if is_fatal {
            return Err(error);
        }

        // These errors depend on the node too, which may change while the settings stay the same.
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
            SettingsStage::Due {
                base_generation, ..
            } if is_transient || depends_on_node => SettingsStage::Due {
                base_generation,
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
                .mark_failed(error(ErrorKind::InvalidConfig), false)
                .is_err()
        );
        assert!(
            SettingsProgress::new(None)
                .mark_failed(error(ErrorKind::InvalidConfig), true)
                .is_ok()
        );

        let mut progress = SettingsProgress::new(None);
        progress.settings_changed(None);
        progress
            .mark_failed(error(ErrorKind::InvalidConfig), false)
            .unwrap();
        assert_eq!(
            progress.stage,
            SettingsStage::Rejected(error(ErrorKind::InvalidConfig))
        );
    }

    #[test]
    fn what_may_pass_stays_due_and_rejected_until_it_does() {
        let mut progress = SettingsProgress::new(Some(1));
        progress
            .mark_failed(error(ErrorKind::Download), false)
            .unwrap();
        progress.settings_changed(Some(1));
        assert!(progress.is_due() && progress.rejection().is_some() && !progress.has_applied());
        progress.mark_applied();
        assert!(!progress.is_due() && progress.rejection().is_none() && progress.has_applied());
    }

    #[test]
    fn a_manual_change_overtakes_a_retry_but_not_the_first_settings() {
        let mut progress = SettingsProgress::new(Some(1));
        assert!(!progress.yield_if_overtaken(&installed(2)));

        progress.mark_applied();
        progress.settings_changed(Some(2));
        progress
            .mark_failed(error(ErrorKind::Download), false)
            .unwrap();
        assert!(!progress.yield_if_overtaken(&installed(2)));
        assert!(progress.yield_if_overtaken(&installed(1)));
        assert!(!progress.is_due() && progress.rejection().is_some());
    }

    #[test]
    fn an_uninstall_overtakes_even_the_first_settings() {
        assert!(
            SettingsProgress::new(Some(1)).yield_if_overtaken(&Generation {
                number: 2,
                ..Generation::default()
            })
        );
    }

    #[test]
    fn a_lost_record_makes_good_settings_due_again_and_bad_ones_not() {
        let mut progress = SettingsProgress::new(Some(1));
        progress.mark_applied();
        progress.record_lost();
        assert!(progress.is_due());

        progress
            .mark_failed(error(ErrorKind::InvalidConfig), false)
            .unwrap();
        progress.record_lost();
        assert!(!progress.is_due());
    }
}
