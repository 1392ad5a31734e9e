//! Pings many hosts at once, from the calling thread's network. A process for each would take most
//! of the comparison's time. It shares no code with `doctor`.

use std::net::{IpAddr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

/// Rounds are counted, not timed, so a busy machine only waits longer. They outlast an ARP retry.
const ROUNDS: usize = 12;
const PAUSE: Duration = Duration::from_millis(125);

/// Whether each host answers a packet of its size, headers included.
pub fn answered(calls: &[(IpAddr, usize)]) -> Vec<bool> {
    // Each gets an id of its own, as with the real ping. The kernel would take a repeated one for
    // the same connection, to which no newer NAT rule applies.
    static COUNT: AtomicU16 = AtomicU16::new(0);
    let new_id = || 0x9000 + COUNT.fetch_add(1, Ordering::Relaxed) % 0x4000;
    let ping = |&(host, size): &(IpAddr, usize)| Ping::new(new_id(), host, size);
    let mut pings: Vec<Ping> = calls.iter().map(ping).collect();
    for _ in 0..ROUNDS {
        for ping in pings.iter_mut().filter(|ping| !ping.is_answered) {
            ping.receive();
            // Without a route, it is lost.
            let _ = ping.socket.send_to(&ping.request, (ping.host, 0));
            ping.receive();
        }
        if pings.iter().all(|ping| ping.is_answered) {
            break;
        }
        sleep(PAUSE);
    }
    pings.iter().map(|ping| ping.is_answered).collect()
}

struct Ping {
    host: IpAddr,
    socket: UdpSocket,
    request: Vec<u8>,
    is_answered: bool,
}

impl Ping {
    fn new(id: u16, host: IpAddr, size: usize) -> Self {
        let (family, protocol, kind, header) = match host {
            IpAddr::V4(_) => (AddressFamily::Inet, SockProtocol::Icmp, 8, 20),
            IpAddr::V6(_) => (AddressFamily::Inet6, SockProtocol::IcmpV6, 128, 40),
        };
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket(family, SockType::Raw, flags, protocol).unwrap();

        // For IPv6 the kernel fills the checksum in.
        let checksum = !(0x0800 + id);
        let mut request = [[kind, 0], checksum.to_be_bytes(), id.to_be_bytes()].concat();
        request.resize(size - header, 0);
        Self {
            host,
            socket: socket.into(),
            request,
            is_answered: false,
        }
    }

    fn receive(&mut self) {
        let (reply, header) = if self.host.is_ipv4() {
            (0, 20)
        } else {
            (129, 0)
        };
        let mut packet = [0; 64];
        while let Ok((_, from)) = self.socket.recv_from(&mut packet) {
            let icmp = &packet[header..];
            self.is_answered |=
                from.ip() == self.host && icmp[0] == reply && icmp[4..6] == self.request[4..6];
        }
    }
}
