//! Decides what the Node's condition says. A state counts only once it has lasted, so it does not
//! flap.

use std::time::{Duration, Instant, SystemTime};

use super::kubernetes::NodeCondition;
use crate::sys::PublicText;

const NO_PROBLEM: &str = "NoProblemFound";

/// The worst thing that the watcher knows of.
#[derive(Clone, Debug)]
pub struct Problem {
    pub reason: String,
    pub message: PublicText,
    /// What makes it the same problem while figures in its message change.
    pub identity: String,
}

#[derive(Default)]
pub struct Debouncer {
    /// The identity that the condition has, and what it says.
    told: Option<(String, NodeCondition)>,
    /// Another identity, and since when it has been seen.
    rising: Option<(String, Instant)>,
}

impl Debouncer {
    /// Returns the condition if it is to change, now that `problem` has been the state for
    /// `debounce`.
    pub fn see(
        &mut self,
        problem: Option<Problem>,
        debounce: Duration,
        now: Instant,
    ) -> Option<NodeCondition> {
        let is_problem = problem.is_some();
        let Problem {
            reason,
            message,
            identity,
        } = problem.unwrap_or(Problem {
            reason: NO_PROBLEM.into(),
            message: PublicText::vetted("cni-installer's checks of this node found nothing wrong"),
            identity: String::new(),
        });
        if self
            .told
            .as_ref()
            .is_some_and(|(told, _)| *told == identity)
        {
            self.rising = None;
            return None;
        }

        self.rising.take_if(|(rising, _)| *rising != identity);
        let (_, since) = self.rising.get_or_insert((identity.clone(), now));
        if now.duration_since(*since) < debounce {
            return None;
        }

        let unchanged = self
            .told
            .take()
            .filter(|(_, told)| told.is_problem == is_problem);
        let since = unchanged.map_or(SystemTime::now(), |(_, told)| told.since);
        let condition = NodeCondition {
            is_problem,
            reason,
            message: message.to_string(),
            since,
        };
        self.told = Some((identity, condition.clone()));
        self.rising = None;
        Some(condition)
    }

    /// When a state that is rising will have lasted long enough.
    pub fn next_deadline(&self, debounce: Duration) -> Option<Instant> {
        self.rising.as_ref().map(|(_, since)| *since + debounce)
    }
}

/// `bridge-clash` gives `BridgeClash`, as Kubernetes writes a reason.
pub fn reason_from(name: &str) -> String {
    name.split('-')
        .flat_map(|word| {
            word.chars()
                .take(1)
                .map(|c| c.to_ascii_uppercase())
                .chain(word.chars().skip(1))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_state_that_lasts_is_told_and_only_once() {
        let problem = |message: &str| {
            Some(Problem {
                reason: "Low".into(),
                message: PublicText::vetted(message),
                identity: "low".into(),
            })
        };
        let (mut steady, start) = (Debouncer::default(), Instant::now());
        let mut told = Vec::new();
        let states = [
            None,
            None,
            problem("a"),
            None,
            problem("b"),
            problem("c"),
            problem("d"),
            None,
            problem("e"),
            None,
            None,
        ];
        for (second, state) in states.into_iter().enumerate() {
            let condition = steady.see(
                state,
                Duration::from_secs(1),
                start + Duration::from_secs(second as u64),
            );
            told.extend(condition.map(|condition| (second, condition.is_problem)));
        }
        assert_eq!(told, [(1, false), (5, true), (10, false)]);
    }
}
