//! A running `watch`, and its endpoints.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::*;

/// A child process that ends with the test.
pub struct Process {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let file = File::options().append(true).open(&log).unwrap();
        Self {
            child: command
                .stdout(file.try_clone().unwrap())
                .stderr(file)
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// Starts a command without capturing its output.
    pub fn spawn(command: &mut Command) -> Self {
        Self {
            child: command.spawn().unwrap(),
            log: tempfile::NamedTempFile::new().unwrap(),
        }
    }

    pub fn take_stderr(&mut self) -> std::process::ChildStderr {
        self.child.stderr.take().unwrap()
    }

    pub fn log(&self) -> String {
        read(&self.log)
    }

    #[track_caller]
    pub fn logs(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), || {
            self.log().contains(text)
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.child.id())
    }

    /// Returns a number from the process's `/proc/PID/status` or `/proc/PID/io`.
    pub fn figure(&self, file: &str, key: &str) -> u64 {
        read(self.proc(file))
            .lines()
            .find_map(|line| {
                line.strip_prefix(key)?
                    .split_whitespace()
                    .nth(1)?
                    .parse()
                    .ok()
            })
            .unwrap()
    }

    pub fn until_stopped(&self) {
        eventually("it has stopped", || {
            read(self.proc("status")).contains("State:\tT")
        });
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("it exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- its log:\n{}", self.log());
        }
    }
}

pub struct Watcher {
    pub process: Process,
    pub address: String,
}

impl Node {
    /// Starts a watcher and waits until it is ready. It does not resync, so only events move it.
    pub fn watch(&self, args: &str) -> Watcher {
        Watcher::start(&mut self.command(&format!("watch --resync 1h {args}"))).ready()
    }
}

impl Watcher {
    pub fn start(command: &mut Command) -> Self {
        let process = Process::start(command.env("CNI_INSTALLER_LISTEN", "127.0.0.1:0"));
        eventually("it listens", || {
            process
                .log()
                .split_once("listening")
                .is_some_and(|(_, rest)| rest.contains('\n'))
        });
        let log = process.log();
        let port: String = log
            .split_once("listening")
            .unwrap()
            .1
            .split_once("127.0.0.1:")
            .unwrap()
            .1
            .chars()
            .take_while(char::is_ascii_digit)
            .collect();
        Self {
            process,
            address: format!("127.0.0.1:{port}"),
        }
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        eventually("it is ready", || self.get("/readyz").0 == 200);
        self
    }

    /// Connects from inside the watcher's network namespace, which on a cluster is not the test's.
    fn connect(&self) -> TcpStream {
        let connect = || TcpStream::connect(&self.address).unwrap();
        let (its, ours) = (self.process.proc("ns/net"), "/proc/thread-self/ns/net");
        match std::fs::read_link(&its) {
            Ok(name) if name != std::fs::read_link(ours).unwrap() => {
                mounts::in_network(&its, connect)
            }
            _ => connect(),
        }
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let mut stream = self.connect();
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n").as_bytes())
            .unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        (
            response[9..12].parse().unwrap(),
            response.split_once("\r\n\r\n").unwrap().1.into(),
        )
    }

    /// Returns the sum of the series whose names start with `name`.
    pub fn metric(&self, name: &str) -> u64 {
        let (_, text) = self.get("/metrics");
        let series = text
            .lines()
            .filter(|line| line.starts_with(&format!("cni_installer_{name}")));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .reduce(|a, b| a + b)
            .expect(name)
    }

    #[track_caller]
    pub fn reaches(&self, metric: &str, value: u64) {
        eventually(&format!("{metric} is {value}"), || {
            self.metric(metric) == value
        });
    }

    /// Returns once the watcher has looked at everything that happened before, by having it repair
    /// a plugin.
    pub fn catch_up(&self, node: &Node) {
        for name in ["loopback", "host-local"] {
            let repairs = self.metric("repairs_total{kind=\"wrong-mode\"}");
            chmod(node.bin(name), 0o700);
            self.reaches("repairs_total{kind=\"wrong-mode\"}", repairs + 1);
        }
    }

    pub fn stop(mut self) {
        self.process.signal(Signal::SIGTERM);
        assert_eq!(self.process.exit_code(), Some(0));
    }
}
