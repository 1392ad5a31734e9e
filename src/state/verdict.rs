//! What came of a trial.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, VariantNames};

use crate::sys::{Error, ErrorKind};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Verdict {
    pub kind: VerdictKind,
    /// Why it failed or was not tried. If it passed, the parts that it could not examine.
    pub remarks: Vec<String>,
    /// What pods would lose by the config. Each completes the sentence "with it, ...".
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<String>,
}

/// Its name is public, as `trial`.
#[derive(
    Clone, Copy, Debug, Deserialize, Display, EnumIter, Eq, PartialEq, Serialize, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum VerdictKind {
    Passed,
    NotTried,
    Failed,
}

impl Verdict {
    pub fn new(kind: VerdictKind, remarks: Vec<String>) -> Self {
        Self {
            kind,
            remarks,
            losses: Vec::new(),
        }
    }

    pub fn failed(reason: impl Into<String>) -> Self {
        Self::new(VerdictKind::Failed, vec![reason.into()])
    }

    pub fn not_tried(reason: impl Into<String>) -> Self {
        Self::new(VerdictKind::NotTried, vec![reason.into()])
    }

    /// Whether it is a reason to refuse the config.
    pub fn objects(&self) -> bool {
        self.kind == VerdictKind::Failed || !self.losses.is_empty()
    }

    /// The verdict that an error reports, if it reports one.
    pub fn of_refusal(error: &Error) -> Option<Self> {
        match error.kind {
            ErrorKind::TrialFailed => Some(Self::failed(&error.message)),
            ErrorKind::NotTried => Some(Self::not_tried(&error.message)),
            _ => None,
        }
    }

    pub fn reason(&self) -> String {
        self.remarks.join("; ")
    }

    /// The verdict on two configs together: the worse one.
    pub fn and(mut self, mut other: Self) -> Self {
        self.losses.append(&mut other.losses);
        match (self.kind, other.kind) {
            (one, another) if one == another => {}
            (VerdictKind::Failed, _) | (_, VerdictKind::Passed) => return self,
            _ => {
                return Self {
                    losses: self.losses,
                    ..other
                };
            }
        }
        for remark in other.remarks {
            if !self.remarks.contains(&remark) {
                self.remarks.push(remark);
            }
        }
        self
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            VerdictKind::Passed if self.remarks.is_empty() => f.write_str("passed"),
            VerdictKind::Passed => write!(f, "passed; not examined: {}", self.remarks.join(", ")),
            kind => write!(f, "{kind}: {}", self.reason()),
        }
    }
}
