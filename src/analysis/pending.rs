//! Changes that have not gone through: refused settings, and a rollout on probation. Neither is a
//! fault of the node, so neither decides an exit status.

use serde::Serialize;

use crate::model::probation::Probation;
use crate::snapshot::Snapshot;

/// Its fields are public JSON, of both `status` and `doctor`.
#[derive(Default, Serialize)]
pub struct Pending {
    pub refused: Option<String>,
    pub probation: Option<String>,
    pub held: bool,
}

impl Pending {
    /// A note that cannot be read counts as none, as it does for `install` and the watcher.
    pub fn of(snapshot: &Snapshot) -> Self {
        let generation = snapshot.books.current().map(|current| current.number);
        let refusal = snapshot.facts.refusal.get(&()).ok().cloned().flatten();
        let probation = snapshot.facts.probation.get(&()).ok().cloned().flatten();
        let hold = probation.as_ref().and_then(Probation::hold);
        Self {
            refused: refusal
                .filter(|it| it.generation == generation)
                .map(|it| it.summary),
            held: hold.is_some(),
            probation: hold.or(probation.as_ref().map(describe_open)),
        }
    }

    /// A label and a sentence for each thing that is pending.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = Vec::new();
        if let Some(summary) = &self.refused {
            let text = format!(
                "the latest settings are not in force ({summary}); correct them, or go back to the earlier ones"
            );
            lines.push(("Refused", text));
        }
        match &self.probation {
            Some(hold) if self.held => {
                let text = format!("{hold}; undo the rollout, or mend the path to them");
                lines.push(("Rollout", text));
            }
            Some(open) => lines.push(("Rollout", open.clone())),
            None => {}
        }
        lines
    }
}

fn describe_open(probation: &Probation) -> String {
    let awaited = match probation.baseline.len() {
        0 => "its watcher has started".into(),
        1 => "1 peer answers again".into(),
        count => format!("{count} peers answer again"),
    };
    format!("a probation is open: the new pod is not ready until {awaited}")
}
