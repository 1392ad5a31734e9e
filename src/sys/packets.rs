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
//! - Firewalls drop and ration ICMP. So a silent path is also tried by TCP, whose reset needs no
//!   ICMP. And each repeated attempt ends with controls: packets whose answers show that ICMP still
//!   gets in.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockProtocol, SockType,
    SockaddrStorage, bind, connect, recvmsg, setsockopt, socket, sockopt,
};

use super::network::Family;

/// The port that traceroute uses, on which nothing listens.
const UDP_PORT: u16 = 33434;
/// The port of the "discard" service. It need not be open, since a reset shows that a host is up.
const TCP_PORT: u16 = 9;
/// The TTL of an ordinary packet.
pub const USUAL_TTL: u8 = 64;
/// The number of replies that shows that ICMP gets in freely. A firewall that rations ICMP may let
/// a single one in by chance, just after it has dropped another.
const ENOUGH_REPLIES: u8 = 2;

/// Where a probe goes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ProbeTarget {
    pub address: IpAddr,
    /// The number of hops to the host that should answer.
    pub ttl: u8,
    /// The size of the full packet in bytes, headers included.
    pub mtu: u32,
    /// The address to send from along the path, or `None` to leave that to the kernel.
    pub source: Option<IpAddr>,
    /// A host to ask by TCP whether it is up, which tells a dead path from a dead host.
    pub host: Option<IpAddr>,
    /// An address at the end of the same path, to ask by TCP.
    pub tcp_address: Option<IpAddr>,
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
    /// Whether `ProbeTarget::tcp_address` answered.
    pub tcp_answers: bool,
    /// How many small packets got a reply.
    small_replies: u8,
    /// How many controls got a reply from `ProbeTarget::host`.
    control_replies: u8,
}

impl ProbeReplies {
    /// Returns true if the path loses large packets: they got no reply, while the small ones that
    /// followed them kept getting one.
    pub fn loses_large_packets(&self) -> bool {
        self.full.is_none() && self.small_replies >= ENOUGH_REPLIES
    }

    /// Returns true if ICMP errors kept coming in while other probes were silent.
    pub fn shows_that_icmp_gets_in(&self) -> bool {
        self.small_replies.max(self.control_replies) >= ENOUGH_REPLIES
    }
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
        if !probes.iter().any(ProbeSockets::awaits_full_reply) {
            break;
        }
        for probe in probes.iter().filter(|probe| probe.awaits_full_reply()) {
            probe.send_full()?;
            if !is_first {
                probe.send_small()?;
            }
        }
        if !is_first || pace == Pace::Quick {
            for probe in &mut probes {
                probe.ask_by_tcp()?;
            }
        }
        if !is_first && pace == Pace::Thorough {
            send_controls(&probes)?;
        }

        // A host behind a firewall never answers by TCP, so only the first attempt goes on waiting
        // when nothing but that answer is missing.
        let is_awaited = |probe: &ProbeSockets| {
            probe.awaits_full_reply() || (is_first && probe.connections().next().is_some())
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

/// Sends the controls: one more small packet along a path that has answered, and one to the own
/// address of each host whose path has not.
///
/// They go last, so that rationed ICMP is spent on the probes. Only targets with a host get any.
fn send_controls(probes: &[ProbeSockets]) -> io::Result<()> {
    let with_host = || probes.iter().filter(|probe| probe.target.host.is_some());
    if let Some(answering) = with_host().find(|probe| !probe.awaits_full_reply()) {
        answering.send_small()?;
    }
    for probe in with_host() {
        if probe.replies.any.is_none() && !probe.replies.shows_that_icmp_gets_in() {
            // A rule that forbids this packet only takes the control away.
            let _ = send_on(probe.control.as_ref(), &[]);
        }
    }
    Ok(())
}

/// The sockets that probe one target, and the replies so far. A UDP socket is `None` if the kernel
/// has no route for it.
struct ProbeSockets {
    target: ProbeTarget,
    small: Option<UdpSocket>,
    full: Option<UdpSocket>,
    /// The socket for controls to the target's host.
    control: Option<UdpSocket>,
    /// The TCP connection to the target's host, while it is under way.
    to_host: Option<TcpStream>,
    /// The TCP connection to the target's `tcp_address`, while it is under way.
    along_path: Option<TcpStream>,
    has_asked_by_tcp: bool,
    replies: ProbeReplies,
}

impl ProbeSockets {
    fn new(target: &ProbeTarget) -> io::Result<Self> {
        Ok(Self {
            target: *target,
            small: udp_socket(target.address, target.ttl, target.source)?,
            full: udp_socket(target.address, target.ttl, target.source)?,
            control: target
                .host
                .and_then(|host| udp_socket(host, USUAL_TTL, None).ok()?),
            to_host: None,
            along_path: None,
            has_asked_by_tcp: false,
            replies: ProbeReplies::default(),
        })
    }

    /// Returns true until the full-size packet is answered, even if it has not been sent.
    fn awaits_full_reply(&self) -> bool {
        self.replies.full.is_none()
    }

    /// Returns the TCP connections that are under way.
    fn connections(&self) -> impl Iterator<Item = &TcpStream> {
        self.to_host.iter().chain(&self.along_path)
    }

    /// Sends the packet that fills the MTU.
    fn send_full(&self) -> io::Result<()> {
        let payload = vec![0; Family::of(self.target.address).udp_payload_size(self.target.mtu)];
        send_on(self.full.as_ref(), &payload)
    }

    /// Sends the packet with no payload, unless enough of those have had a reply.
    fn send_small(&self) -> io::Result<()> {
        if self.replies.small_replies < ENOUGH_REPLIES {
            send_on(self.small.as_ref(), &[])?;
        }
        Ok(())
    }

    /// Starts the TCP connections: along the path, and to the host unless the path has answered
    /// already. Only the first call does anything.
    fn ask_by_tcp(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.has_asked_by_tcp, true) {
            return Ok(());
        }
        if let Some(address) = self.target.tcp_address {
            self.along_path = start_tcp_connect(address, self.target.ttl, self.target.source)?;
        }
        if let Some(host) = self.target.host
            && self.awaits_full_reply()
        {
            self.to_host = start_tcp_connect(host, USUAL_TTL, None)?;
        }
        Ok(())
    }

    /// Records the replies that have arrived, without waiting for more.
    fn receive(&mut self) {
        let (target, replies) = (self.target, &mut self.replies);
        let [full, small, control] = [&self.full, &self.small, &self.control]
            .map(|socket| socket.as_ref().and_then(take_icmp_error));
        replies.full = replies.full.or(full);
        replies.any = replies.any.or(full).or(small);
        replies.small_replies += u8::from(small.is_some());
        let is_from_host = |reply: ProbeReply| Some(reply.from) == target.host;
        replies.control_replies += u8::from(control.is_some_and(is_from_host));

        replies.host_answers |= take_tcp_answer(&mut self.to_host, target.host);
        replies.tcp_answers |= take_tcp_answer(&mut self.along_path, target.tcp_address);
    }
}

/// Starts a TCP connection to `address` without waiting. Returns `None` unless it is under way.
pub(super) fn start_tcp_connect(
    address: IpAddr,
    ttl: u8,
    source: Option<IpAddr>,
) -> io::Result<Option<TcpStream>> {
    let socket = socket_with_error_queue(address, SockType::Stream, None)?;
    prepare(&socket, address, ttl, source)?;
    let address = SockaddrStorage::from(SocketAddr::new(address, TCP_PORT));
    let is_under_way = connect(socket.as_raw_fd(), &address) == Err(Errno::EINPROGRESS);
    Ok(is_under_way.then(|| socket.into()))
}

/// Takes `connection` away if it has ended, and returns true if `address` has answered it. A
/// firewall's rejection counts as an answer too, if it comes from that address.
fn take_tcp_answer(connection: &mut Option<TcpStream>, address: Option<IpAddr>) -> bool {
    let Some(stream) = connection else {
        return false;
    };
    let error = stream.take_error().ok().flatten();
    if error.is_none() && stream.peer_addr().is_err() {
        return false;
    }
    let has_answered = match take_icmp_error(stream) {
        Some(refusal) => Some(refusal.from) == address,
        None => error.is_none_or(|cause| cause.kind() == io::ErrorKind::ConnectionRefused),
    };
    *connection = None;
    has_answered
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

/// Sets the TTL and the source address of the packets that `socket` sends to the address `to`.
pub(super) fn prepare(
    socket: &OwnedFd,
    to: IpAddr,
    ttl: u8,
    source: Option<IpAddr>,
) -> nix::Result<()> {
    if let Some(source) = source {
        // An address that has gone, or is not usable yet, leaves the choice to the kernel.
        let _ = bind(
            socket.as_raw_fd(),
            &SockaddrStorage::from(SocketAddr::new(source, 0)),
        );
    }
    match to {
        IpAddr::V4(_) => setsockopt(socket, sockopt::Ipv4Ttl, &ttl.into()),
        IpAddr::V6(_) => setsockopt(socket, sockopt::Ipv6Ttl, &ttl.into()),
    }
}

/// Opens a UDP socket with this TTL, and connects it to `address`. Returns `None` if it cannot
/// connect, as when there is no route.
fn udp_socket(address: IpAddr, ttl: u8, source: Option<IpAddr>) -> io::Result<Option<UdpSocket>> {
    let socket = socket_with_error_queue(address, SockType::Datagram, None)?;
    prepare(&socket, address, ttl, source)?;
    let socket = UdpSocket::from(socket);
    match socket.connect((address, UDP_PORT)) {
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
        let udp = [&probe.small, &probe.full, &probe.control];
        sockets.extend(
            udp.into_iter()
                .flatten()
                .map(|socket| (socket.as_fd(), PollFlags::empty())),
        );
        sockets.extend(
            probe
                .connections()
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
