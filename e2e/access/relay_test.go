package access_test

import (
	"encoding/binary"
	"io"
	"net"
	"sync"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

// A relay stands before a plaintext rank and keeps the hellos that pass, so
// that tests can offer real ones at the wrong time and place.
type relay struct {
	net.Listener
	hellos chan *pb.Hello
}

func newRelay(t *testing.T) relay {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return relay{l, make(chan *pb.Hello, 64)}
}

func (r relay) forward(target string) {
	for {
		in, err := r.Accept()
		if err != nil {
			return
		}
		go func() {
			defer in.Close()
			out, err := net.Dial("tcp", target)
			if err != nil {
				return
			}
			var wg sync.WaitGroup
			wg.Go(func() {
				defer out.Close()
				r.readHello(io.TeeReader(in, out))
				_, _ = io.Copy(out, in)
			})
			_, _ = io.Copy(in, out)
			_ = in.Close()
			wg.Wait()
		}()
	}
}

// readHello reads up to the first DATA frame, which on a link holds the hello.
func (r relay) readHello(in io.Reader) {
	const preface, messagePrefix = 24, 5
	_, err := io.CopyN(io.Discard, in, preface)
	for err == nil {
		var header [9]byte
		if _, err = io.ReadFull(in, header[:]); err != nil {
			return
		}
		frame := make([]byte, binary.BigEndian.Uint32(header[:])>>8)
		if _, err = io.ReadFull(in, frame); err == nil && header[3] == 0 {
			var signal pb.Signal
			if proto.Unmarshal(frame[messagePrefix:], &signal) == nil && signal.GetHello() != nil {
				r.hellos <- signal.GetHello()
			}
			return
		}
	}
}
