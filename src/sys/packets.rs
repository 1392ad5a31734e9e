//! Sends probes from the calling thread's network namespace. That takes no capability.
//!
//! A probe is a UDP packet whose TTL ends on the host that is asked. That host answers with an ICMP
//! error, which the socket's error queue hands to us with its sender.
//!
//! - A kernel sends one address six such errors at once, and then one a second. So the full packet
//!   goes first, and the small one only while that has no reply.
//! - A hop that says "too big" loses nothing: the kernel learns the size, as a pod's would, and the
//!   next attempt fits.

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

/// traceroute's, on which nothing listens.
const UDP_PORT: u16 = 33434;
/// "discard". A reset is as good an answer as a connection.
pub(super) const TCP_PORT: u16 = 9;

/// Where a probe goes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ProbeTarget {
    pub target: IpAddr,
    pub ttl: u8,
    /// The size of the full packet.
    pub mtu: u32,
    /// Who is asked by TCP whether it is up, to tell a dead path from a dead host.
    pub host: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProbeReply {
    pub from: IpAddr,
    /// "Time exceeded", which only the hop at the end of the TTL sends. Else it is a refusal.
    pub is_expiry: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeReplies {
    /// The reply to a packet of either size.
    pub any: Option<ProbeReply>,
    pub full: Option<ProbeReply>,
    pub host_answers: bool,
}

/// How long to wait for replies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// For a baseline, which keeps flanneld waiting. It asks every host, silent path or not.
    Quick,
    /// For a verdict. It outlasts the second for which a kernel may withhold its ICMP errors.
    Thorough,
}

/// When each attempt ends, in milliseconds from the start.
pub(super) fn attempts(pace: Pace) -> &'static [u64] {
    match pace {
        Pace::Quick => &[40, 120, 240],
        Pace::Thorough => &[80, 200, 1300, 1650],
    }
}

/// All at once. An error means that this process may not send them.
pub fn send(aims: &[ProbeTarget], pace: Pace) -> io::Result<Vec<ProbeReplies>> {
    let mut flights = aims
        .iter()
        .map(ProbeSockets::new)
        .collect::<io::Result<Vec<_>>>()?;
    let start = Instant::now();

    for (attempt, end) in attempts(pace).iter().enumerate() {
        let is_first = attempt == 0;
        for flight in flights.iter_mut().filter(|it| it.is_open()) {
            flight.send(!is_first)?;
            if !is_first || pace == Pace::Quick {
                flight.ask_host()?;
            }
        }

        // Behind a firewall a host never answers, so only one attempt waits for that alone.
        let is_awaited = |it: &ProbeSockets| it.is_open() || (is_first && it.to_host.is_some());
        let deadline = start + Duration::from_millis(*end);
        while flights.iter().any(is_awaited) && wait(&flights, deadline)? {
            for flight in &mut flights {
                flight.receive();
            }
        }
    }

    // On a busy node, the time may be up before this thread gets to see a reply.
    for flight in &mut flights {
        flight.receive();
    }
    Ok(flights.into_iter().map(|it| it.heard).collect())
}

/// The sockets of one aim. Where the kernel has no route to the target, only its host is asked.
struct ProbeSockets {
    aim: ProbeTarget,
    small: Option<UdpSocket>,
    full: Option<UdpSocket>,
    to_host: Option<TcpStream>,
    has_asked_host: bool,
    heard: ProbeReplies,
}

impl ProbeSockets {
    fn new(aim: &ProbeTarget) -> io::Result<Self> {
        Ok(Self {
            aim: *aim,
            small: udp_socket(aim)?,
            full: udp_socket(aim)?,
            to_host: None,
            has_asked_host: false,
            heard: ProbeReplies::default(),
        })
    }

    fn is_open(&self) -> bool {
        self.heard.full.is_none()
    }

    fn send(&self, with_small: bool) -> io::Result<()> {
        let payload = vec![0; Family::of(self.aim.target).payload_of(self.aim.mtu)];
        send_on(self.full.as_ref(), &payload)?;
        if with_small && self.heard.any.is_none() {
            send_on(self.small.as_ref(), &[])?;
        }
        Ok(())
    }

    fn ask_host(&mut self) -> io::Result<()> {
        if self.has_asked_host {
            return Ok(());
        }
        let Some(host) = self.aim.host else {
            return Ok(());
        };
        self.has_asked_host = true;
        let socket = socket_with_errors(host, SockType::Stream, None)?;
        let address = SockaddrStorage::from(SocketAddr::new(host, TCP_PORT));
        match connect(socket.as_raw_fd(), &address) {
            Ok(()) | Err(Errno::EINPROGRESS) => self.to_host = Some(socket.into()),
            Err(cause) => self.heard.host_answers = cause == Errno::ECONNREFUSED,
        }
        Ok(())
    }

    fn receive(&mut self) {
        let [full, small] = [&self.full, &self.small].map(|it| it.as_ref().and_then(take_reply));
        self.heard.full = self.heard.full.or(full);
        self.heard.any = self.heard.any.or(full).or(small);

        let Some(stream) = &self.to_host else {
            return;
        };
        let error = stream.take_error().ok().flatten();
        if error.is_some() || stream.peer_addr().is_ok() {
            // A firewall that rejects is the host's answer too, if it comes from the host.
            self.heard.host_answers = match take_reply(stream) {
                Some(refusal) => Some(refusal.from) == self.aim.host,
                None => error.is_none_or(|it| it.kind() == io::ErrorKind::ConnectionRefused),
            };
            self.to_host = None;
        }
    }
}

pub(super) fn socket_with_errors(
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

fn udp_socket(aim: &ProbeTarget) -> io::Result<Option<UdpSocket>> {
    let socket = UdpSocket::from(socket_with_errors(aim.target, SockType::Datagram, None)?);
    match aim.target {
        IpAddr::V4(_) => socket.set_ttl(aim.ttl.into())?,
        IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6Ttl, &aim.ttl.into())?,
    }
    match socket.connect((aim.target, UDP_PORT)) {
        Ok(()) => Ok(Some(socket)),
        Err(cause) if is_forbidden(&cause) => Err(cause),
        Err(_) => Ok(None),
    }
}

/// Any other error is that of an earlier packet, or the loss of this one.
pub(super) fn send_on(socket: Option<&UdpSocket>, payload: &[u8]) -> io::Result<()> {
    match socket.map(|socket| socket.send(payload)) {
        Some(Err(cause)) if is_forbidden(&cause) => Err(cause),
        _ => Ok(()),
    }
}

/// By a security policy or an OUTPUT rule, neither of which a pod's packet would meet.
fn is_forbidden(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EPERM)
}

/// Returns whether a socket has news before `deadline`.
fn wait(flights: &[ProbeSockets], deadline: Instant) -> io::Result<bool> {
    let mut sockets: Vec<(BorrowedFd<'_>, PollFlags)> = Vec::new();
    for flight in flights {
        // An error wakes `poll` unasked.
        let udp = flight.small.iter().chain(&flight.full);
        sockets.extend(udp.map(|it| (it.as_fd(), PollFlags::empty())));
        sockets.extend(
            flight
                .to_host
                .iter()
                .map(|it| (it.as_fd(), PollFlags::POLLOUT)),
        );
    }
    let mut polled: Vec<_> = sockets
        .into_iter()
        .map(|(it, flags)| PollFd::new(it, flags))
        .collect();
    poll_until(&mut polled, deadline)
}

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

/// Empties the socket's error queue, and returns the first reply in it.
pub(super) fn take_reply(socket: &impl AsRawFd) -> Option<ProbeReply> {
    let mut space = nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6);
    let mut first = None;
    let flags = MsgFlags::MSG_ERRQUEUE;
    while let Ok(message) = recvmsg::<()>(socket.as_raw_fd(), &mut [], Some(&mut space), flags) {
        first = first.or(message.cmsgs().into_iter().flatten().find_map(reply_in));
    }
    first
}

fn reply_in(message: ControlMessageOwned) -> Option<ProbeReply> {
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
