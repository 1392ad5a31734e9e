//! Calls a server as a program would, from the calling thread's network namespace. A call either
//! opens a TCP connection and sends nothing on it, or asks a DNS server for one name by UDP.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{SockType, SockaddrStorage, connect};

use super::packets::{Pace, poll_until, prepare, socket_with_error_queue, take_icmp_error};

const TYPE_A: u8 = 1;
const TYPE_AAAA: u8 = 28;
const DNS_HEADER: usize = 12;

/// One connection or one DNS question.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Call {
    pub to: SocketAddr,
    /// The name to ask a DNS server for, or `None` for a TCP connection.
    pub name: Option<String>,
    pub ttl: u8,
}

/// What became of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallResult {
    /// The connection was accepted, or the DNS server answered, with this address if it gave one.
    Answered(Option<IpAddr>),
    /// The DNS server answered with this error code.
    DnsError(u8),
    Refused,
    /// The TTL ran out at this router.
    Expired(IpAddr),
    Silent,
    /// The caller has no route to the server.
    NoRoute,
    /// The caller's own firewall does not let the packet out.
    Forbidden,
}

impl CallResult {
    /// Returns true if the call got to a server, and its answer got back.
    pub fn has_arrived(self) -> bool {
        matches!(self, Self::Answered(_) | Self::DnsError(_))
    }
}

/// A call and its socket. The result is `Silent` for as long as the call is under way.
struct OpenCall {
    /// A TCP socket is held as a `UdpSocket` too, only for that type's methods.
    socket: UdpSocket,
    /// The DNS message, which is empty for a TCP connection.
    question: Vec<u8>,
    result: CallResult,
}

/// Makes all `calls` at once, and returns their results in the same order. It waits 240 ms at a
/// quick pace. At a thorough one it waits 1.3 s, which outlasts one lost packet.
pub fn make_calls(calls: &[Call], pace: Pace) -> io::Result<Vec<CallResult>> {
    let deadlines: &[u64] = match pace {
        Pace::Quick => &[240],
        Pace::Thorough => &[400, 1300],
    };
    let mut open = Vec::new();
    for call in calls {
        open.push(OpenCall::start(call)?);
    }

    let start = Instant::now();
    for end in deadlines {
        for call in &mut open {
            call.send_question();
        }
        while wait_for_event(&open, start + Duration::from_millis(*end))? {
            for call in &mut open {
                call.receive();
            }
        }
    }
    // On a busy node, the time may be up before this thread gets to see an answer.
    for call in &mut open {
        call.receive();
    }
    Ok(open.iter().map(|call| call.result).collect())
}

impl OpenCall {
    fn start(call: &Call) -> io::Result<Self> {
        let (kind, question) = match &call.name {
            Some(name) => (SockType::Datagram, dns_question(name, call.to.ip())),
            None => (SockType::Stream, Vec::new()),
        };
        let socket = socket_with_error_queue(call.to.ip(), kind, None)?;
        prepare(&socket, call.to.ip(), call.ttl, None)?;
        let result = match connect(socket.as_raw_fd(), &SockaddrStorage::from(call.to)) {
            Ok(()) | Err(Errno::EINPROGRESS) => CallResult::Silent,
            Err(Errno::EPERM) => CallResult::Forbidden,
            Err(Errno::ECONNREFUSED) => CallResult::Refused,
            Err(_) => CallResult::NoRoute,
        };
        Ok(Self {
            socket: socket.into(),
            question,
            result,
        })
    }

    fn send_question(&mut self) {
        if self.result != CallResult::Silent || self.question.is_empty() {
            return;
        }
        let sent = self.socket.send(&self.question);
        if sent.is_err_and(|cause| cause.raw_os_error() == Some(Errno::EPERM as i32)) {
            self.result = CallResult::Forbidden;
        }
    }

    /// Records the result if it has come, without waiting for it.
    fn receive(&mut self) {
        if self.result != CallResult::Silent {
            return;
        }
        let mut answer = [0; 512];
        self.result = match take_icmp_error(&self.socket) {
            Some(reply) if reply.is_expiry => CallResult::Expired(reply.from),
            Some(_) => CallResult::Refused,
            None if !self.question.is_empty() => match self.socket.recv(&mut answer) {
                Ok(length) => parse_dns_answer(&self.question, &answer[..length]),
                Err(_) => CallResult::Silent,
            },
            None if self.socket.peer_addr().is_ok() => CallResult::Answered(None),
            None => match self.socket.take_error() {
                Ok(None) => CallResult::Silent,
                _ => CallResult::Refused,
            },
        };
    }
}

/// Waits until a call that is under way has something to report. Returns false if there is no such
/// call, or if `deadline` comes first.
fn wait_for_event(calls: &[OpenCall], deadline: Instant) -> io::Result<bool> {
    let mut polled = Vec::new();
    for call in calls
        .iter()
        .filter(|call| call.result == CallResult::Silent)
    {
        let event = if call.question.is_empty() {
            PollFlags::POLLOUT
        } else {
            PollFlags::POLLIN
        };
        polled.push(PollFd::new(call.socket.as_fd(), event));
    }
    Ok(!polled.is_empty() && poll_until(&mut polled, deadline)?)
}

/// Returns the DNS message that asks for an address of `name`, in the family of `server`.
fn dns_question(name: &str, server: IpAddr) -> Vec<u8> {
    let mut message = fastrand::u16(..).to_be_bytes().to_vec();
    // Recursion is desired, and there is one question.
    message.extend([1, 0, 0, 1, 0, 0, 0, 0, 0, 0]);
    for label in name.split('.').filter(|label| !label.is_empty()) {
        message.push(label.len() as u8);
        message.extend(label.as_bytes());
    }
    let kind = if server.is_ipv4() { TYPE_A } else { TYPE_AAAA };
    message.extend([0, 0, kind, 0, 1]);
    message
}

/// Reads the answer to `question`. A message that answers something else counts as silence.
fn parse_dns_answer(question: &[u8], answer: &[u8]) -> CallResult {
    if answer.len() < DNS_HEADER || answer[..2] != question[..2] {
        return CallResult::Silent;
    }
    match answer[3] & 0x0f {
        0 => CallResult::Answered(answer.get(question.len()..).and_then(first_address)),
        code => CallResult::DnsError(code),
    }
}

/// Returns the address in the first record of `records`, if that has one.
fn first_address(records: &[u8]) -> Option<IpAddr> {
    // The record's name is a pointer to the question's, or else that name in full.
    let name_length = match records.first()? {
        0xc0.. => 2,
        _ => records.iter().position(|byte| *byte == 0)? + 1,
    };
    let (fields, data) = records.get(name_length..)?.split_at_checked(10)?;
    match fields[..2] {
        [0, TYPE_A] => Some(IpAddr::from(*data.first_chunk::<4>()?)),
        [0, TYPE_AAAA] => Some(IpAddr::from(*data.first_chunk::<16>()?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_gives_its_address_or_its_error_and_no_part_of_one_panics() {
        let address = IpAddr::from([10, 96, 0, 1]);
        let question = dns_question("kubernetes.default.svc.cluster.local.", address);
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 30, 0, 4, 10, 96, 0, 1];
        let mut answer = [&question[..], &record].concat();
        let parse = |answer: &[u8]| parse_dns_answer(&question, answer);

        assert_eq!(parse(&answer), CallResult::Answered(Some(address)));
        for length in 0..answer.len() {
            assert_ne!(parse(&answer[..length]), parse(&answer));
        }
        answer[3] = 0x82;
        assert_eq!(parse(&answer), CallResult::DnsError(2));
        answer[0] ^= 1;
        assert_eq!(parse(&answer), CallResult::Silent);
    }
}
