//! Shows a download: a bar on a terminal, and an occasional log line elsewhere.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LOG_EVERY: Duration = Duration::from_secs(10);

pub struct DownloadProgress {
    bar: Option<ProgressBar>,
    total: Option<u64>,
    logged: Instant,
}

impl DownloadProgress {
    pub fn new(total: Option<u64>, as_bar: bool) -> Self {
        let bar = as_bar.then(|| {
            let template = if total.is_some() {
                "[{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}"
            } else {
                "{bytes} {bytes_per_sec}"
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
            bar.with_style(style.progress_chars("=> "))
                .with_finish(ProgressFinish::AndClear)
        });
        Self {
            bar,
            total,
            logged: Instant::now(),
        }
    }

    pub fn reach(&mut self, bytes: u64) {
        if let Some(bar) = &self.bar {
            bar.set_position(bytes);
        } else if self.logged.elapsed() >= LOG_EVERY {
            tracing::info!(bytes, total = self.total, "still downloading");
            self.logged = Instant::now();
        }
    }
}
