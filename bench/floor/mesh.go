//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

const (
	patience = 30 * time.Second
	spinning = 200 * time.Microsecond // before a rank sleeps in poll(2)
)

// A mesh has a nonblocking socket to every other rank.
type mesh struct {
	rank, size int
	sockets    []int
	waiting    []unix.PollFd
}

// connect dials the ranks below this one and accepts those above.
func connect(rank int, addresses []string) (*mesh, error) {
	m := &mesh{rank: rank, size: len(addresses), sockets: make([]int, len(addresses))}
	listener, err := net.Listen("tcp", addresses[rank])
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer time.AfterFunc(patience, func() { listener.Close() }).Stop()
	for peer := range rank {
		conn, err := net.Dial("tcp", addresses[peer])
		for start := time.Now(); err != nil && time.Since(start) < patience; {
			time.Sleep(10 * time.Millisecond)
			conn, err = net.Dial("tcp", addresses[peer])
		}
		if err != nil {
			return nil, err
		}
		if _, err := conn.Write([]byte{byte(rank)}); err != nil {
			return nil, err
		}
		if err := m.adopt(peer, conn); err != nil {
			return nil, err
		}
	}
	for range m.size - rank - 1 {
		conn, err := listener.Accept()
		if err != nil {
			return nil, err
		}
		var peer [1]byte
		if _, err := io.ReadFull(conn, peer[:]); err != nil {
			return nil, err
		}
		if err := m.adopt(int(peer[0]), conn); err != nil {
			return nil, err
		}
	}
	return m, nil
}

// adopt takes a connection's socket away from Go's poller.
func (m *mesh) adopt(peer int, conn net.Conn) error {
	defer conn.Close()
	tcp, ok := conn.(*net.TCPConn)
	if !ok || peer >= m.size {
		return fmt.Errorf("%v is no rank", conn.RemoteAddr())
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	var dupErr error
	err = raw.Control(func(fd uintptr) { m.sockets[peer], dupErr = unix.Dup(int(fd)) })
	return errors.Join(err, dupErr)
}

// A transfer is what remains to be sent to a peer and received from it.
type transfer struct {
	peer       int
	send, recv []byte
}

// exchange completes the transfers, which must not share a direction of a socket.
func (m *mesh) exchange(transfers ...transfer) error {
	var stalled time.Time
	for {
		moved := 0
		m.waiting = m.waiting[:0]
		for i := range transfers {
			t := &transfers[i]
			sent, sendErr := m.advance(t.peer, &t.send, unix.Write, unix.POLLOUT)
			received, recvErr := m.advance(t.peer, &t.recv, unix.Read, unix.POLLIN)
			if err := errors.Join(sendErr, recvErr); err != nil {
				return fmt.Errorf("rank %d: %w", t.peer, err)
			}
			moved += sent + received
		}
		switch {
		case len(m.waiting) == 0:
			return nil
		case moved > 0:
			stalled = time.Time{}
		case stalled.IsZero():
			stalled = time.Now()
		case time.Since(stalled) < spinning:
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // ranks may outnumber cores
		default:
			if ready, _ := unix.Poll(m.waiting, int(patience.Milliseconds())); ready == 0 {
				return fmt.Errorf("no rank has answered for %v", patience)
			}
		}
	}
}

// advance moves what it can of *data, and notes what to wait for if some is left.
func (m *mesh) advance(peer int, data *[]byte, move func(int, []byte) (int, error), event int16) (int, error) {
	if len(*data) == 0 {
		return 0, nil
	}
	n, err := move(m.sockets[peer], *data)
	switch {
	case errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR):
		n = 0
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.ErrUnexpectedEOF
	}
	if *data = (*data)[n:]; len(*data) > 0 {
		m.waiting = append(m.waiting, unix.PollFd{Fd: int32(m.sockets[peer]), Events: event})
	}
	return n, nil
}
