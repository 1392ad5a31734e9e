//! Spreads independent work over a few threads.

use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::error::{Error, Result};

/// More threads than this only add memory: there are about twenty plugins.
const MAX_THREADS: usize = 4;

/// Applies CPU-bound `work` to each item in parallel, and returns the results in the items' order.
/// It uses no more threads than the cgroup's quota pays for.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = if items.len() < 2 {
        1
    } else {
        thread::available_parallelism().map_or(1, NonZero::get)
    };
    map_on(threads.min(MAX_THREADS), items, work)
}

/// Applies `work` that mostly waits for the disk to each item in parallel, and returns the results
/// in the items' order. It ignores the CPU quota, since concurrent syncs share a journal commit.
pub fn map_io<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    map_on(MAX_THREADS, items, work)
}

/// Runs two jobs side by side if the cgroup's quota pays for two threads, and else in turn.
pub fn both(first: impl FnOnce() + Send, second: impl FnOnce() + Send) {
    type Job<'a> = Box<dyn FnOnce() + Send + 'a>;
    let jobs: [Job<'_>; 2] = [Box::new(first), Box::new(second)];
    map(&jobs.map(|job| Mutex::new(Some(job))), |job| {
        if let Some(job) = job.lock().ok().and_then(|mut job| job.take()) {
            job();
        }
    });
}

/// Applies `work` to each item on up to `threads` threads, of which the calling thread is one. Each
/// thread takes the next free item, and the results are put back in order.
fn map_on<T: Sync, R: Send>(threads: usize, items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let drain = || {
        let take = || {
            let index = next.fetch_add(1, Ordering::Relaxed);
            items.get(index).map(|item| (index, work(item)))
        };
        std::iter::from_fn(take).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // At a process limit a spawn fails, and this thread does the work alone.
        let spawn = |_| spawn(scope, drain).ok();
        let others: Vec<_> = (1..threads.min(items.len())).filter_map(spawn).collect();
        let mut results = drain();
        results.extend(others.into_iter().flat_map(join));
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Starts a scoped thread. Unlike `Scope::spawn`, it returns an error rather than panic if the
/// thread cannot start.
pub fn spawn<'scope, R: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    work: impl FnOnce() -> R + Send + 'scope,
) -> Result<thread::ScopedJoinHandle<'scope, R>> {
    thread::Builder::new()
        .spawn_scoped(scope, work)
        .map_err(spawn_error)
}

/// Makes the error for a thread that could not be started.
pub fn spawn_error(cause: std::io::Error) -> Error {
    Error::from_system_call("start a thread", &cause)
}

/// Waits for a thread, and passes its panic on.
pub fn join<R>(handle: thread::ScopedJoinHandle<'_, R>) -> R {
    handle
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
