package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"testing/iotest"

	"google.golang.org/grpc/mem"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

// tcpPair returns a connection and the plain socket at its other end.
func tcpPair(t *testing.T) (*Conn, net.Conn) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { _ = listener.Close() }()
	far, err := new(net.Dialer).DialContext(t.Context(), "tcp", listener.Addr().String())
	must(t, err)
	near, err := listener.Accept()
	must(t, err)
	s := newSocket(near, Settings{})
	t.Cleanup(func() { _, _ = s.Close(), far.Close() })
	return newConn(s, s), far
}

func message(seq uint64, payload []byte) []byte {
	m := append((&chunk.Header{Seq: seq, Call: []byte("call")}).Append(make([]byte, chunk.Prefix), len(payload)), payload...)
	binary.BigEndian.PutUint32(m[1:], uint32(len(m)-chunk.Prefix))
	return m
}

// appendFrame appends a DATA frame, with that much padding unless it is negative.
func appendFrame(b []byte, stream uint32, data []byte, padding int) []byte {
	if padding >= 0 {
		data = slices.Concat([]byte{byte(padding)}, data, make([]byte, padding))
	}
	header := dataHeader(stream, len(data))
	if padding >= 0 {
		header[4] = flagPadded
	}
	return append(append(b, header[:]...), data...)
}

func appendFullFrames(b []byte, stream uint32, data []byte) []byte {
	for part := range slices.Chunk(data, frameSize) {
		b = appendFrame(b, stream, part, -1)
	}
	return b
}

// A transport reads frames and messages as gRPC does, into dirty buffers.
type transport struct {
	conn    io.Reader
	partial map[uint32][]byte
}

// next reads a frame, and returns the messages that it completes.
func (tr *transport) next() (stream uint32, messages [][]byte, err error) {
	var f frameState
	header := make([]byte, frameHeader)
	if _, err := io.ReadFull(tr.conn, header); err != nil {
		return 0, nil, err
	}
	f.takeHeader(header)
	if f.left > frameSize {
		return 0, nil, errors.New("the frame is too long")
	}
	data := bytes.Repeat([]byte{0xdd}, f.left)
	if _, err := io.ReadFull(tr.conn, data); err != nil || !f.data {
		return 0, nil, err
	}
	if f.padded() {
		if len(data) == 0 || int(data[0]) >= len(data) {
			return 0, nil, errors.New("the padding is too long")
		}
		data = data[1 : len(data)-int(data[0])]
	}
	tr.partial[f.stream] = append(tr.partial[f.stream], data...)
	rest := tr.partial[f.stream]
	for len(rest) >= chunk.Prefix && uint64(len(rest)-chunk.Prefix) >= uint64(binary.BigEndian.Uint32(rest[1:])) {
		end := chunk.Prefix + int(binary.BigEndian.Uint32(rest[1:]))
		messages, rest = append(messages, rest[chunk.Prefix:end]), rest[end:]
	}
	tr.partial[f.stream] = rest
	return f.stream, messages, nil
}

func decode(inlet *Inlet, message []byte) (*Incoming, error) {
	in := NewIncoming(inlet)
	return in, in.UnmarshalBuffers(mem.BufferSlice{mem.SliceBuffer(message)})
}

// A flow is one stream of a random script.
type flow struct {
	inlet    Inlet
	payloads []byte   // all of them
	unsent   [][]byte // messages
	received [][]byte // messages
	decoded  [][]byte // payloads
	memory   []byte   // has berths in it, and zeros between them
	reserved []bool
}

func newFlow(random *rand.Rand, source *rand.ChaCha8, reserving bool) *flow {
	f := new(flow)
	sizes := []int{0, 1, chunk.MinPlaced - 1, chunk.MinPlaced, frameSize - 43, 3 * frameSize, readAhead + 1, 300_000, chunk.MaxPayload}
	for seq := range uint64(9) {
		payload := make([]byte, sizes[random.IntN(len(sizes))])
		_, _ = source.Read(payload)
		f.payloads, f.unsent = append(f.payloads, payload...), append(f.unsent, message(seq, payload))
	}
	f.memory, f.reserved = make([]byte, len(f.payloads)), make([]bool, len(f.payloads))
	for at := 0; reserving && at < len(f.memory); {
		end := min(at+1+random.IntN(200_000), len(f.memory))
		if random.IntN(3) > 0 {
			f.inlet.Reserve(uint64(at), f.memory[at:end])
			copy(f.reserved[at:end], slices.Repeat([]bool{true}, end-at))
		}
		at = end
	}
	return f
}

func (f *flow) decodeOne(t *testing.T) {
	in, err := decode(&f.inlet, f.received[0])
	if must(t, err); in.Seq != uint64(len(f.decoded)) || string(in.Call) != "call" {
		t.Fatalf("chunk %d has the header %+v", len(f.decoded), in.Header)
	}
	f.received, f.decoded = f.received[1:], append(f.decoded, bytes.Join(in.Pieces, nil))
	in.Free()
}

// script frames the flows' messages, mostly as gRPC does, but also as anything
// else may that speaks HTTP/2.
func script(random *rand.Rand, flows []*flow) (b []byte) {
	left := func(f *flow) bool { return len(f.unsent) > 0 }
	for stream := 0; slices.ContainsFunc(flows, left); {
		if random.IntN(12) == 0 || !left(flows[stream]) {
			stream = random.IntN(len(flows))
			continue
		}
		f, n, padding := flows[stream], frameSize, -1
		switch random.IntN(60) {
		case 0:
			b = append(b, 0, 0, 4, typeWindowUpdate, 0, 0, 0, 0, byte(stream+1), 0, 0, 1, 0)
		case 1, 2:
			n = random.IntN(40)
		case 3:
			n, padding = random.IntN(frameSize-256), random.IntN(256)
		case 4:
			f.unsent = [][]byte{bytes.Join(f.unsent, nil)}
		}
		n = min(n, len(f.unsent[0]))
		b = appendFrame(b, uint32(stream+1), f.unsent[0][:n], padding)
		if f.unsent[0] = f.unsent[0][n:]; len(f.unsent[0]) == 0 {
			f.unsent = f.unsent[1:]
		}
	}
	return b
}

func TestPayloadsSurviveAnyFraming(t *testing.T) {
	for seed := range byte(30) {
		source := rand.NewChaCha8([32]byte{seed})
		random := rand.New(source)
		conn, far := tcpPair(t)
		if seed%3 == 0 { // as under TLS
			conn = newConn(struct{ net.Conn }{conn.socket}, conn.socket)
		}
		flows := []*flow{newFlow(random, source, true), newFlow(random, source, false), newFlow(random, source, false)}
		conn.intake.bind(1, &flows[0].inlet)
		conn.intake.bind(2, &flows[1].inlet)
		go func(b []byte) {
			defer func() { _ = far.Close() }()
			for part := range slices.Chunk(b, []int{len(b), 70_001, 4099, frameSize + frameHeader}[seed%4]) {
				_, _ = far.Write(part)
			}
		}(script(random, flows))

		for tr := (transport{conn, map[uint32][]byte{}}); ; {
			stream, messages, err := tr.next()
			if errors.Is(err, io.EOF) {
				break
			}
			if must(t, err); len(messages) == 0 {
				continue
			}
			f := flows[stream-1]
			if f.received = append(f.received, messages...); random.IntN(2) == 0 { // the receiver lags
				f.decodeOne(t)
			}
		}
		for i, f := range flows {
			for len(f.received) > 0 {
				f.decodeOne(t)
			}
			if !bytes.Equal(bytes.Join(f.decoded, nil), f.payloads) {
				t.Fatalf("seed %d, stream %d: the payloads came damaged", seed, i+1)
			}
			for at, b := range f.memory {
				if b != 0 && !f.reserved[at] {
					t.Fatalf("seed %d: byte %d was written, but not reserved", seed, at)
				}
			}
		}
	}
}

func TestAReservedPayloadLandsInPlace(t *testing.T) {
	conn, far := tcpPair(t)
	var inlet Inlet
	conn.intake.bind(1, &inlet)
	payload, memory := bytes.Repeat([]byte("0123456"), 100_000), make([]byte, 700_000)
	inlet.Reserve(0, memory)
	go func() { _, _ = far.Write(appendFullFrames(nil, 1, message(0, payload))) }()

	var messages [][]byte
	for tr := (transport{conn, map[uint32][]byte{}}); len(messages) == 0; {
		var err error
		_, messages, err = tr.next()
		must(t, err)
	}
	in, err := decode(&inlet, messages[0])
	must(t, err)
	if len(in.Pieces) != 1 || &in.Pieces[0][0] != &memory[0] || !bytes.Equal(memory, payload) {
		t.Error("the payload is not in the memory reserved for it")
	}
	if bytes.Contains(messages[0], payload[:7]) {
		t.Error("the payload was also copied to gRPC")
	}
}

// Under the race detector this also shows that nothing writes the buffer.
func TestRecallFreesTheBufferInTheMidstOfAPayload(t *testing.T) {
	conn, far := tcpPair(t)
	var inlet Inlet
	conn.intake.bind(1, &inlet)
	memory := make([]byte, chunk.MaxPayload)
	inlet.Reserve(0, memory)
	frames := appendFullFrames(nil, 1, message(0, bytes.Repeat([]byte{1}, len(memory))))
	const first = 10
	begun, done := make(chan struct{}), make(chan error)
	go func() {
		tr := transport{conn, map[uint32][]byte{}}
		for i := 1; ; i++ {
			if _, messages, err := tr.next(); err != nil || len(messages) > 0 {
				done <- err
				return
			}
			if i == first {
				close(begun)
			}
		}
	}()
	_, err := far.Write(frames[:first*(frameHeader+frameSize)+100])
	must(t, err)
	<-begun
	inlet.Recall()
	if memory[0] != 1 {
		t.Fatal("nothing had landed, so nothing was recalled")
	}
	clear(memory)
	_, err = far.Write(frames[first*(frameHeader+frameSize)+100:])
	must(t, errors.Join(err, <-done))
	if bytes.Contains(memory, []byte{1}) {
		t.Error("the buffer was written after Recall")
	}
}

func FuzzIntake(f *testing.F) {
	f.Add(appendFullFrames(nil, 1, slices.Concat(message(1, make([]byte, chunk.MinPlaced)), message(2, []byte{1}))))
	f.Add(appendFrame(nil, 1, message(1, nil), 3))
	f.Add(appendFrame(nil, 1, []byte{0, 255, 255, 255, 255, 50, 255}, -1))
	f.Fuzz(func(t *testing.T, b []byte) {
		// Whatever the bytes, an inlet changes nothing in what gets decoded.
		read := func(bound bool) (payloads [][]byte) {
			var inlet Inlet
			r := &intake{source: iotest.HalfReader(bytes.NewReader(b))}
			if bound {
				r.bind(1, &inlet)
				inlet.Reserve(100, make([]byte, chunk.MinPlaced))
			}
			for tr := (transport{r, map[uint32][]byte{}}); ; {
				stream, messages, err := tr.next()
				for i := 0; stream == 1 && i < len(messages) && err == nil; i++ {
					var in *Incoming
					if in, err = decode(&inlet, messages[i]); err == nil {
						payloads = append(payloads, bytes.Join(in.Pieces, nil))
					}
				}
				if err != nil {
					return payloads
				}
			}
		}
		if !slices.EqualFunc(read(true), read(false), bytes.Equal) {
			t.Error("the payloads differ")
		}
	})
}
