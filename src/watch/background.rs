//! The slow work that a look has asked for, on threads of its own.

use std::sync::Arc;
use std::time::Duration;

use super::job::Job;
use super::retry::Retry;
use super::shared::Shared;
use crate::install::{DownloadContext, Installer, Prerequisites, RunOptions};
use crate::node::Node;
use crate::settings::Settings;
use crate::sys::Result;

pub struct BackgroundJobs {
    /// Holds what they bring, until a look has used it.
    pub flow: Arc<Installer>,
    shared: Arc<Shared>,
    /// Each has a thread, so that a download that hangs keeps no config from coming back.
    refill: Option<Job<()>>,
    examination: Option<Job<()>>,
    refill_retry: Retry,
}

impl BackgroundJobs {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        let flow = Arc::new(Installer::new(node, false));
        Self {
            flow,
            shared,
            refill: None,
            examination: None,
            refill_retry: Retry::up_to(Duration::from_secs(120)),
        }
    }

    pub fn is_examining(&self) -> bool {
        self.examination.is_some()
    }

    /// Returns whether a job has brought something. An error is that of an examination.
    pub fn collect(&mut self) -> Result<bool> {
        let refilled = Job::finish(&mut self.refill);
        match &refilled {
            Some(Ok(())) => self.refill_retry.reset(),
            Some(Err(error)) => {
                tracing::error!(kind = %error.kind, "{}", error.line());
                self.refill_retry.failed();
            }
            None => {}
        }
        let examined = Job::finish(&mut self.examination).transpose()?;
        Ok(examined.is_some() || matches!(refilled, Some(Ok(()))))
    }

    /// Starts what is wanted and not yet under way. With nothing under way, the flow starts afresh.
    pub fn follow(&mut self, wants: Option<Prerequisites>, settings: Option<&Settings>) {
        if let Some(wants) = wants {
            self.start_refill(&wants, settings);
            if wants.questions.has_questions() && self.examination.is_none() {
                let flow = self.flow.clone();
                self.examination = Some(Job::start(&self.shared, move |_| {
                    flow.answer_questions(&wants, &RunOptions::default());
                    Ok(())
                }));
            }
        }
        if self.refill.is_none() && self.examination.is_none() {
            self.flow.workspace.discard();
            self.flow = Arc::new(Installer::new(self.flow.node.clone(), false));
        }
    }

    fn start_refill(&mut self, wants: &Prerequisites, settings: Option<&Settings>) {
        let Some(settings) = settings.cloned() else {
            return;
        };
        if wants.blobs.is_empty() || self.refill.is_some() || self.refill_retry.is_waiting() {
            return;
        }
        let (flow, wants) = (self.flow.clone(), wants.clone());
        let work = move |hooks: &_| {
            flow.refill(
                &wants,
                Some(DownloadContext {
                    settings: &settings,
                    hooks,
                }),
            )
        };
        self.refill = Some(Job::start(&self.shared, work));
    }
}
