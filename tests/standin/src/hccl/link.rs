//! Messages between a rank and the hub, with waits that can time out and be taken up again.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Instant;

pub struct Message {
    /// The words say what is asked for. In a reply, a first word of 1 marks a refusal, whose one part is the reason.
    pub words: [usize; 4],
    pub parts: Vec<Vec<u8>>,
}

const WORD: usize = size_of::<usize>();

impl Message {
    pub fn reply(outcome: Result<Vec<Vec<u8>>, String>) -> Self {
        match outcome {
            Ok(parts) => Self { words: [0; 4], parts },
            Err(reason) => Self { words: [1; 4], parts: vec![reason.into_bytes()] },
        }
    }

    pub fn into_parts(self) -> Result<Vec<Vec<u8>>, String> {
        if self.words[0] == 0 { Ok(self.parts) } else { Err(String::from_utf8_lossy(&self.parts[0]).into()) }
    }

    /// Encodes the words, the number of parts, each part's length, and the parts.
    fn encode(&self) -> Vec<u8> {
        let header = self.words.into_iter().chain([self.parts.len()]).chain(self.parts.iter().map(Vec::len));
        let mut bytes: Vec<u8> = header.flat_map(usize::to_ne_bytes).collect();
        self.parts.iter().for_each(|part| bytes.extend_from_slice(part));
        bytes
    }

    /// Returns `None` until the whole message is there.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let word = |index: usize| Some(usize::from_ne_bytes(*bytes.get(index * WORD..)?.first_chunk()?));
        let count = word(4)?;
        let mut rest = bytes.get((5 + count) * WORD..)?;
        let parts: Vec<_> =
            (0..count).map(|part| rest.split_off(..word(5 + part)?)).collect::<Option<_>>()?;
        let words = [word(0)?, word(1)?, word(2)?, word(3)?];
        Some(Self { words, parts: parts.into_iter().map(<[u8]>::to_vec).collect() })
    }
}

/// The two ends take turns, so at most one message is on its way.
pub struct Link {
    socket: UnixStream,
    outgoing: Vec<u8>,
    sent: usize,
    incoming: Vec<u8>,
}

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, outgoing: Vec::new(), sent: 0, incoming: Vec::new() }
    }

    pub fn over_network(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        // Reads, writes and timeouts are the same system calls for any stream socket.
        Ok(Self::new(OwnedFd::from(socket).into()))
    }

    /// Leaves a message for `receive` to send.
    pub fn post(&mut self, message: &Message) {
        (self.outgoing, self.sent) = (message.encode(), 0);
    }

    pub fn send(&mut self, message: &Message) -> io::Result<()> {
        self.socket.write_all(&message.encode())
    }

    /// Sends what is posted and waits for the answer. Returns `None` if the deadline comes first.
    pub fn receive(&mut self, deadline: Instant) -> io::Result<Option<Message>> {
        loop {
            if let Some(message) = Message::decode(&self.incoming) {
                self.incoming.clear();
                return Ok(Some(message));
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(None);
            }
            let progress = if self.sent < self.outgoing.len() {
                self.socket.set_write_timeout(Some(left))?;
                self.socket.write(&self.outgoing[self.sent..]).inspect(|len| self.sent += len)
            } else {
                let mut chunk = [0; 1 << 16];
                self.socket.set_read_timeout(Some(left))?;
                self.socket.read(&mut chunk).inspect(|&len| self.incoming.extend_from_slice(&chunk[..len]))
            };
            match progress {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Err(error);
                }
                _ => (),
            }
        }
    }
}
