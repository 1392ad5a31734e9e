//! Calls a host itself, from the calling thread's network namespace: by ping, and by TCP to a
//! closed port. A kernel limits neither answer, so a run soon after another gets them too.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{SockProtocol, SockType, SockaddrStorage, connect};

use super::network::Family;
use super::packets::{Pace, TCP_PORT, attempts, send_on, socket_with_errors, take_reply};

const ECHO_REQUEST: u8 = 8;
const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V6: u8 = 129;

/// What came back when a host itself was called, by ping and by TCP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PingResult {
    Answered,
    /// An ICMP error from this address.
    Refused(IpAddr),
    Silent,
}

/// An error means that this process may not ping. Many hosts answer nothing else, so their silence
/// would prove nothing.
pub fn ping_host(host: IpAddr, pace: Pace) -> io::Result<PingResult> {
    let ping = Ping::new(host)?;
    let mut stream = None;
    let mut outcome = PingResult::Silent;
    let start = Instant::now();

    for (attempt, end) in attempts(pace).iter().enumerate() {
        ping.send(0)?;
        if attempt == 1 {
            stream = call(host)?;
        }

        let deadline = start + Duration::from_millis(*end);
        while wait(&ping.socket, stream.as_ref(), deadline)? {
            if let Some(refusal) = take_reply(&ping.socket) {
                outcome = PingResult::Refused(refusal.from);
            }
            if ping.is_answered() {
                return Ok(PingResult::Answered);
            }

            let Some(ended) = stream.take_if(has_ended) else {
                continue;
            };
            // A connection is no answer, since a mesh's proxy in the pod accepts any. And a
            // firewall that has refused the ping may have forged the reset.
            match take_reply(&ended) {
                Some(refusal) => return Ok(PingResult::Refused(refusal.from)),
                None if outcome == PingResult::Silent && is_reset(&ended) => {
                    return Ok(PingResult::Answered);
                }
                None => {}
            }
        }
    }

    // On a busy node, the time may be up before this thread gets to see the answer.
    if ping.is_answered() {
        return Ok(PingResult::Answered);
    }
    Ok(outcome)
}

/// Whether `host` answers a ping of `size` bytes, headers included.
pub fn answers_ping(host: IpAddr, size: u32) -> io::Result<bool> {
    let ping = Ping::new(host)?;
    let start = Instant::now();
    for end in attempts(Pace::Thorough) {
        // An echo's header is as long as that of UDP.
        ping.send(Family::of(host).payload_of(size))?;
        while wait(&ping.socket, None, start + Duration::from_millis(*end))? {
            take_reply(&ping.socket);
            if ping.is_answered() {
                return Ok(true);
            }
        }
    }
    Ok(ping.is_answered())
}

struct Ping {
    host: IpAddr,
    socket: UdpSocket,
    /// A raw socket for IPv4 hands over the IP header too.
    has_header: bool,
}

impl Ping {
    /// A ping socket takes a group that the namespace allows, and a raw one takes NET_RAW.
    fn new(host: IpAddr) -> io::Result<Self> {
        let protocol = match host {
            IpAddr::V4(_) => SockProtocol::Icmp,
            IpAddr::V6(_) => SockProtocol::IcmpV6,
        };
        let open = |kind| socket_with_errors(host, kind, Some(protocol));
        let (socket, is_raw) = match open(SockType::Datagram) {
            Ok(socket) => (socket, false),
            Err(_) => (open(SockType::Raw)?, true),
        };
        Ok(Self {
            host,
            socket: socket.into(),
            has_header: is_raw && host.is_ipv4(),
        })
    }

    /// Without a route, nothing is sent, and so the host is silent.
    fn send(&self, payload: usize) -> io::Result<()> {
        let kind = match self.host {
            IpAddr::V4(_) => ECHO_REQUEST,
            IpAddr::V6(_) => ECHO_REQUEST_V6,
        };
        // The checksum is that of IPv4. For IPv6 the kernel fills it in.
        let id = fastrand::u16(1..0x8000);
        let checksum = !((u16::from(kind) << 8).wrapping_add(id));
        let mut packet = [[kind, 0], checksum.to_be_bytes(), id.to_be_bytes(), [0, 0]].concat();
        packet.resize(packet.len() + payload, 0);

        let is_connected = self.socket.connect((self.host, 0)).is_ok();
        send_on(is_connected.then_some(&self.socket), &packet)
    }

    fn is_answered(&self) -> bool {
        let reply = match self.host {
            IpAddr::V4(_) => ECHO_REPLY,
            IpAddr::V6(_) => ECHO_REPLY_V6,
        };
        let mut packet = [0; 128];
        while let Ok((length, from)) = self.socket.recv_from(&mut packet) {
            let header = if self.has_header {
                4 * usize::from(packet[0] & 0x0f)
            } else {
                0
            };
            if from.ip() == self.host && packet[..length].get(header) == Some(&reply) {
                return true;
            }
        }
        false
    }
}

fn call(host: IpAddr) -> io::Result<Option<TcpStream>> {
    let socket = socket_with_errors(host, SockType::Stream, None)?;
    let address = SockaddrStorage::from(SocketAddr::new(host, TCP_PORT));
    let is_under_way = connect(socket.as_raw_fd(), &address) == Err(Errno::EINPROGRESS);
    Ok(is_under_way.then(|| socket.into()))
}

fn has_ended(stream: &mut TcpStream) -> bool {
    let mut polled = [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)];
    poll(&mut polled, PollTimeout::ZERO).is_ok_and(|count| count > 0)
}

fn is_reset(stream: &TcpStream) -> bool {
    let error = stream.take_error().ok().flatten();
    error.is_some_and(|it| it.kind() == io::ErrorKind::ConnectionRefused)
}

/// Returns whether a socket has news before `deadline`.
fn wait(ping: &UdpSocket, stream: Option<&TcpStream>, deadline: Instant) -> io::Result<bool> {
    let mut polled = vec![PollFd::new(ping.as_fd(), PollFlags::POLLIN)];
    polled.extend(stream.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLOUT)));
    super::packets::poll_until(&mut polled, deadline)
}
