//! Probes the path to a host from the calling thread's network namespace. That needs no capability.
//!
//! A probe is a UDP packet whose TTL ends on the host that is asked. That host answers with an ICMP
//! error, which the socket's error queue hands to us with its sender. A probe has two sizes: a full
//! packet of the MTU's size, and a small one with no payload.
//!
//! - A kernel sends one address six such errors at once, and then one a second. So the full packet
//!   goes first, and the small one only while the full one has no reply.
//! - A hop that says "too big" does not count as a loss: the kernel learns the size, as a pod's
//!   would, and the next attempt fits.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockProtocol, SockType,
    SockaddrStorage, connect, recvmsg, setsockopt, socket, sockopt,
};

use super::network::Family;

/// The port that traceroute uses, on which nothing listens.
const UDP_PORT: u16 = 33434;
/// The port of the "discard" service. It need not be open, since a reset shows that a host is up.
pub(super) const TCP_PORT: u16 = 9;

/// Where a probe goes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ProbeTarget {
    pub address: IpAddr,
    /// The number of hops to the host that should answer.
    pub ttl: u8,
    /// The size of the full packet in bytes, headers included.
    pub mtu: u32,
    /// A host to ask by TCP whether it is up, which tells a dead path from a dead host.
    pub host: Option<IpAddr>,
}

/// An ICMP error that came back for a probe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProbeReply {
    pub from: IpAddr,
    /// True for "time exceeded", which only the hop at the end of the TTL sends. Any other error is
    /// a refusal.
    pub is_expiry: bool,
}

/// Everything that came back for one `ProbeTarget`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeReplies {
    /// The reply to a packet of either size.
    pub any: Option<ProbeReply>,
    /// The reply to the full packet.
    pub full: Option<ProbeReply>,
    /// Whether `ProbeTarget::host` answered by TCP. It is also false if the host was not asked.
    pub host_answers: bool,
}

/// How long to wait for replies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// Waits 240 ms at most. It suits a baseline, during which flanneld is kept waiting. Every host
    /// is asked by TCP at once, whether or not its path is silent.
    Quick,
    /// Waits 1650 ms at most. It suits a verdict, since it outlasts the second for which a kernel
    /// may withhold its ICMP errors.
    Thorough,
}

/// Returns the time at which each attempt ends, in milliseconds from the start of the first.
pub(super) fn attempt_deadlines(pace: Pace) -> &'static [u64] {
    match pace {
        Pace::Quick => &[40, 120, 240],
        Pace::Thorough => &[80, 200, 1300, 1650],
    }
}

/// Probes all targets at once, and returns their replies in the same order. A target is tried again
/// until its full packet gets a reply or the attempts run out.
///
/// Silence is no error. An error means that this process may not send probes.
pub fn send(targets: &[ProbeTarget], pace: Pace) -> io::Result<Vec<ProbeReplies>> {
    let mut probes = targets
        .iter()
        .map(ProbeSockets::new)
        .collect::<io::Result<Vec<_>>>()?;
    let start = Instant::now();

    for (attempt, end) in attempt_deadlines(pace).iter().enumerate() {
        let is_first = attempt == 0;
        for probe in probes.iter_mut().filter(|probe| probe.awaits_full_reply()) {
            probe.send_full()?;
            if !is_first {
                probe.send_small()?;
            }
            if !is_first || pace == Pace::Quick {
                probe.ask_host()?;
            }
        }

        // A host behind a firewall never answers by TCP, so only the first attempt goes on waiting
        // when nothing but that answer is missing.
        let is_awaited = |probe: &ProbeSockets| {
            probe.awaits_full_reply() || (is_first && probe.to_host.is_some())
        };
        let deadline = start + Duration::from_millis(*end);
        while probes.iter().any(is_awaited) && wait_for_event(&probes, deadline)? {
            for probe in &mut probes {
                probe.receive();
            }
        }
    }

    // On a busy node, the time may be up before this thread gets to see a reply.
    for probe in &mut probes {
        probe.receive();
    }
    Ok(probes.into_iter().map(|probe| probe.replies).collect())
}

/// The sockets that probe one target, and the replies so far. If the kernel has no route to the
/// target, there are no UDP sockets, and only its host is asked.
struct ProbeSockets {
    target: ProbeTarget,
    small: Option<UdpSocket>,
    full: Option<UdpSocket>,
    /// The TCP connection to the target's host, while it is under way.
    to_host: Option<TcpStream>,
    has_asked_host: bool,
    replies: ProbeReplies,
}

impl ProbeSockets {
    fn new(target: &ProbeTarget) -> io::Result<Self> {
        Ok(Self {
            target: *target,
            small: udp_socket(target)?,
            full: udp_socket(target)?,
            to_host: None,
            has_asked_host: false,
            replies: ProbeReplies::default(),
        })
    }

    /// Returns true until the full-size packet is answered, even if it has not been sent.
    fn awaits_full_reply(&self) -> bool {
        self.replies.full.is_none()
    }

    /// Sends the packet that fills the MTU.
    fn send_full(&self) -> io::Result<()> {
        let payload = vec![0; Family::of(self.target.address).udp_payload_size(self.target.mtu)];
        send_on(self.full.as_ref(), &payload)
    }

    /// Sends the packet with no payload, unless some packet has already had a reply.
    fn send_small(&self) -> io::Result<()> {
        if self.replies.any.is_none() {
            send_on(self.small.as_ref(), &[])?;
        }
        Ok(())
    }

    /// Starts a TCP connection to the target's host, to learn whether it is up. Only the first call
    /// does anything.
    fn ask_host(&mut self) -> io::Result<()> {
        if self.has_asked_host {
            return Ok(());
        }
        let Some(host) = self.target.host else {
            return Ok(());
        };
        self.has_asked_host = true;
        let socket = socket_with_error_queue(host, SockType::Stream, None)?;
        let address = SockaddrStorage::from(SocketAddr::new(host, TCP_PORT));
        match connect(socket.as_raw_fd(), &address) {
            Ok(()) | Err(Errno::EINPROGRESS) => self.to_host = Some(socket.into()),
            Err(cause) => self.replies.host_answers = cause == Errno::ECONNREFUSED,
        }
        Ok(())
    }

    /// Records the replies that have arrived, without waiting for more.
    fn receive(&mut self) {
        let [full, small] =
            [&self.full, &self.small].map(|socket| socket.as_ref().and_then(take_icmp_error));
        self.replies.full = self.replies.full.or(full);
        self.replies.any = self.replies.any.or(full).or(small);

        let Some(stream) = &self.to_host else {
            return;
        };
        let error = stream.take_error().ok().flatten();
        if error.is_some() || stream.peer_addr().is_ok() {
            // A firewall's rejection counts as an answer too, if it comes from the host itself.
            self.replies.host_answers = match take_icmp_error(stream) {
                Some(refusal) => Some(refusal.from) == self.target.host,
                None => error.is_none_or(|cause| cause.kind() == io::ErrorKind::ConnectionRefused),
            };
            self.to_host = None;
        }
    }
}

/// Opens a non-blocking socket of the family of `to`, which queues the ICMP errors that it gets.
pub(super) fn socket_with_error_queue(
    to: IpAddr,
    kind: SockType,
    protocol: Option<SockProtocol>,
) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    if to.is_ipv4() {
        let socket = socket(AddressFamily::Inet, kind, flags, protocol)?;
        setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
        Ok(socket)
    } else {
        let socket = socket(AddressFamily::Inet6, kind, flags, protocol)?;
        setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?;
        Ok(socket)
    }
}

/// Opens a UDP socket with the target's TTL, and connects it. Returns `None` if it cannot connect,
/// as when there is no route.
fn udp_socket(target: &ProbeTarget) -> io::Result<Option<UdpSocket>> {
    let socket = UdpSocket::from(socket_with_error_queue(
        target.address,
        SockType::Datagram,
        None,
    )?);
    match target.address {
        IpAddr::V4(_) => socket.set_ttl(target.ttl.into())?,
        IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6Ttl, &target.ttl.into())?,
    }
    match socket.connect((target.address, UDP_PORT)) {
        Ok(()) => Ok(Some(socket)),
        Err(cause) if is_forbidden(&cause) => Err(cause),
        Err(_) => Ok(None),
    }
}

/// Sends `payload` if there is a socket, and fails only if sending is forbidden. Any other error
/// belongs to an earlier packet, or just means that this packet is lost.
pub(super) fn send_on(socket: Option<&UdpSocket>, payload: &[u8]) -> io::Result<()> {
    match socket.map(|socket| socket.send(payload)) {
        Some(Err(cause)) if is_forbidden(&cause) => Err(cause),
        _ => Ok(()),
    }
}

/// Returns true if a security policy or an OUTPUT rule refused the packet. A pod's packet would
/// meet neither, so this says nothing about the path.
fn is_forbidden(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EPERM)
}

/// Waits until any socket of `probes` has something to report. Returns false if `deadline` comes
/// first.
fn wait_for_event(probes: &[ProbeSockets], deadline: Instant) -> io::Result<bool> {
    let mut sockets: Vec<(BorrowedFd<'_>, PollFlags)> = Vec::new();
    for probe in probes {
        // `poll` reports a queued error without being asked for any event.
        let udp = probe.small.iter().chain(&probe.full);
        sockets.extend(udp.map(|socket| (socket.as_fd(), PollFlags::empty())));
        sockets.extend(
            probe
                .to_host
                .iter()
                .map(|socket| (socket.as_fd(), PollFlags::POLLOUT)),
        );
    }
    let mut polled: Vec<_> = sockets
        .into_iter()
        .map(|(socket, flags)| PollFd::new(socket, flags))
        .collect();
    poll_until(&mut polled, deadline)
}

/// Waits for an event on any of `polled`. Returns false if `deadline` comes first or has passed. An
/// interruption by a signal gives true, so that the caller looks and then waits again.
pub(super) fn poll_until(polled: &mut [PollFd<'_>], deadline: Instant) -> io::Result<bool> {
    let left = deadline.saturating_duration_since(Instant::now());
    match poll(
        polled,
        PollTimeout::try_from(left).unwrap_or(PollTimeout::ZERO),
    ) {
        Ok(count) => Ok(count > 0 && !left.is_zero()),
        Err(Errno::EINTR) => Ok(true),
        Err(cause) => Err(cause.into()),
    }
}

/// Empties the socket's error queue, and returns the first ICMP error in it that counts as a reply.
pub(super) fn take_icmp_error(socket: &impl AsRawFd) -> Option<ProbeReply> {
    let mut space = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
    let mut first = None;
    let flags = MsgFlags::MSG_ERRQUEUE;
    while let Ok(message) = recvmsg::<()>(socket.as_raw_fd(), &mut [], Some(&mut space), flags) {
        first = first.or(message
            .cmsgs()
            .into_iter()
            .flatten()
            .find_map(parse_icmp_error));
    }
    first
}

/// Turns a message of the error queue into a reply. Returns `None` for "too big", and for an error
/// that has no sender.
fn parse_icmp_error(message: ControlMessageOwned) -> Option<ProbeReply> {
    const TIME_EXCEEDED: u8 = 11;
    const TIME_EXCEEDED_V6: u8 = 3;

    let (error, from, expiry) = match message {
        ControlMessageOwned::Ipv4RecvErr(error, Some(from)) => {
            let from = Ipv4Addr::from_bits(u32::from_be(from.sin_addr.s_addr));
            (error, IpAddr::V4(from), TIME_EXCEEDED)
        }
        ControlMessageOwned::Ipv6RecvErr(error, Some(from)) => {
            let from = Ipv6Addr::from(from.sin6_addr.s6_addr);
            (error, IpAddr::V6(from), TIME_EXCEEDED_V6)
        }
        _ => return None,
    };
    let is_too_big = error.ee_errno == libc::EMSGSIZE as u32;
    (!is_too_big && !from.is_unspecified()).then_some(ProbeReply {
        from,
        is_expiry: error.ee_type == expiry,
    })
}
