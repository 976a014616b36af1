package wire

import (
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"
)

// polled returns a connection that is polled again and again.
func polled(t *testing.T) (*Conn, net.Conn) {
	conn, far := tcpPair(t)
	var poller Poller
	var polling sync.WaitGroup
	poller.Watch(conn)
	polling.Go(func() {
		for t.Context().Err() == nil {
			conn.Fetch()
			poller.Poll(conn, nil)
			time.Sleep(time.Microsecond) // as a call blocks after a poll; on one core the other end could not run
		}
	})
	t.Cleanup(polling.Wait)
	return conn, far
}

// A failure here is a hang.
func TestAPolledReaderMissesNeitherBytesNorTheEnd(t *testing.T) {
	for round := range 100 {
		t.Run("", func(t *testing.T) {
			conn, far := polled(t)
			go func() { _, _ = io.CopyN(far, far, 20); _ = far.Close() }()
			b := make([]byte, 100)
			for i := range byte(20) {
				_, err := conn.socket.Write([]byte{i})
				must(t, err)
				if n, err := conn.socket.Read(b); n != 1 || b[0] != i {
					t.Fatalf("the echo of %d is %v, %v", i, b[:n], err)
				}
			}
			if round%2 == 0 {
				go conn.Abandon()
			}
			if _, err := conn.socket.Read(b); !errors.Is(err, io.EOF) && !errors.Is(err, net.ErrClosed) {
				t.Fatalf("the last read gave %v", err)
			}
		})
	}
}
