//! Asks whether a host is up, from the calling thread's network namespace: by ping, and by TCP to a
//! closed port. A kernel limits the rate of neither answer, so a run soon after another gets them
//! too.

use std::io;
use std::net::{IpAddr, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{SockProtocol, SockType};

use super::network::Family;
use super::packets::{
    Pace, USUAL_TTL, attempt_deadlines, send_on, socket_with_error_queue, start_tcp_connect,
    take_icmp_error,
};

const ECHO_REQUEST: u8 = 8;
const ECHO_REPLY: u8 = 0;
const ECHO_REQUEST_V6: u8 = 128;
const ECHO_REPLY_V6: u8 = 129;

/// What came back when a host was asked by ping and by TCP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PingResult {
    Answered,
    /// An ICMP error came from this address.
    Refused(IpAddr),
    Silent,
}

/// Asks whether `host` is up: by ping, and from the second attempt on by TCP as well.
///
/// An error means that this process may not ping. TCP is not tried alone then, because many hosts
/// answer only pings, so their silence would prove nothing.
pub fn ping_host(host: IpAddr, pace: Pace) -> io::Result<PingResult> {
    let ping = Ping::new(host)?;
    let mut stream = None;
    let mut outcome = PingResult::Silent;
    let start = Instant::now();

    for (attempt, end) in attempt_deadlines(pace).iter().enumerate() {
        ping.send(0)?;
        if attempt == 1 {
            stream = start_tcp_connect(host, USUAL_TTL, None)?;
        }

        let deadline = start + Duration::from_millis(*end);
        while wait_for_event(&ping.socket, stream.as_ref(), deadline)? {
            if let Some(refusal) = take_icmp_error(&ping.socket) {
                outcome = PingResult::Refused(refusal.from);
            }
            if ping.is_answered() {
                return Ok(PingResult::Answered);
            }

            let Some(ended) = stream.take_if(has_connect_ended) else {
                continue;
            };
            // Only a reset counts as an answer by TCP, since a mesh's proxy in the pod accepts any
            // connection. Even a reset does not count after a refused ping, because the firewall
            // that refused may have forged it.
            match take_icmp_error(&ended) {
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

/// Returns true if `host` answers a ping of `size` bytes, headers included.
pub fn answers_ping(host: IpAddr, size: u32) -> io::Result<bool> {
    let ping = Ping::new(host)?;
    let start = Instant::now();
    for end in attempt_deadlines(Pace::Thorough) {
        // An echo's header is as long as that of UDP.
        ping.send(Family::of(host).udp_payload_size(size))?;
        while wait_for_event(&ping.socket, None, start + Duration::from_millis(*end))? {
            take_icmp_error(&ping.socket);
            if ping.is_answered() {
                return Ok(true);
            }
        }
    }
    Ok(ping.is_answered())
}

/// An ICMP socket that pings one host.
struct Ping {
    host: IpAddr,
    /// An ICMP socket, held as a `UdpSocket` only for that type's methods.
    socket: UdpSocket,
    /// Whether received packets start with the IP header, as on a raw socket for IPv4.
    has_header: bool,
}

impl Ping {
    /// Opens a ping socket, or else a raw socket. The first needs a group that the namespace allows
    /// to ping, and the second needs CAP_NET_RAW.
    fn new(host: IpAddr) -> io::Result<Self> {
        let protocol = match host {
            IpAddr::V4(_) => SockProtocol::Icmp,
            IpAddr::V6(_) => SockProtocol::IcmpV6,
        };
        let open = |kind| socket_with_error_queue(host, kind, Some(protocol));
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

    /// Sends one echo request with `payload` bytes of zeros. Without a route nothing is sent, so
    /// the host seems silent.
    fn send(&self, payload: usize) -> io::Result<()> {
        let kind = match self.host {
            IpAddr::V4(_) => ECHO_REQUEST,
            IpAddr::V6(_) => ECHO_REQUEST_V6,
        };
        // This checksum is right for IPv4. For IPv6 the kernel fills in its own.
        let id = fastrand::u16(1..0x8000);
        let checksum = !((u16::from(kind) << 8).wrapping_add(id));
        let mut packet = [[kind, 0], checksum.to_be_bytes(), id.to_be_bytes(), [0, 0]].concat();
        packet.resize(packet.len() + payload, 0);

        let is_connected = self.socket.connect((self.host, 0)).is_ok();
        send_on(is_connected.then_some(&self.socket), &packet)
    }

    /// Reads the packets that have arrived, and returns true if one is the host's echo reply.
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

/// Returns true if the attempt to connect has succeeded or failed.
fn has_connect_ended(stream: &mut TcpStream) -> bool {
    let mut polled = [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)];
    poll(&mut polled, PollTimeout::ZERO).is_ok_and(|count| count > 0)
}

/// Returns true if the connection was refused. That clears the socket's error.
fn is_reset(stream: &TcpStream) -> bool {
    let error = stream.take_error().ok().flatten();
    error.is_some_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
}

/// Waits until the ping socket or the TCP connection has something to report. Returns false if
/// `deadline` comes first.
fn wait_for_event(
    ping: &UdpSocket,
    stream: Option<&TcpStream>,
    deadline: Instant,
) -> io::Result<bool> {
    let mut polled = vec![PollFd::new(ping.as_fd(), PollFlags::POLLIN)];
    polled.extend(stream.map(|stream| PollFd::new(stream.as_fd(), PollFlags::POLLOUT)));
    super::packets::poll_until(&mut polled, deadline)
}
