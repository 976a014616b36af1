package sharedmem

import (
	"net"
	"os"
	"sync"
)

// maxAttached is enough for a region and a doorbell.
const maxAttached = 2

// KeepFiles returns a listener whose Unix connections keep the files that come
// with their first bytes, for [TakeFiles]. So a client can pass files to a
// server of any protocol, and one that does not expect them never sees them.
func KeepFiles(l net.Listener) net.Listener { return listener{l} }

type listener struct{ net.Listener }

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if socket, ok := conn.(*net.UnixConn); ok {
		return &keepingConn{Conn: conn, unread: socket}, nil
	}
	return conn, err
}

type keepingConn struct {
	net.Conn
	unread *net.UnixConn // nil after the first Read

	mu     sync.Mutex
	files  []*os.File
	closed bool
}

func (c *keepingConn) Read(p []byte) (int, error) {
	socket := c.unread
	if socket == nil || len(p) == 0 {
		return c.Conn.Read(p)
	}
	n, files, err := Receive(socket, p, maxAttached)
	if n > 0 {
		c.unread = nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		CloseFiles(files)
	} else {
		c.files = files
	}
	return n, err
}

func (c *keepingConn) Close() error {
	CloseFiles(c.take())
	return c.Conn.Close()
}

func (c *keepingConn) take() (files []*os.File) {
	c.mu.Lock()
	defer c.mu.Unlock()
	files, c.files, c.closed = c.files, nil, true
	return files
}

// A remoteAddr leads back to its connection, since a gRPC handler is given only
// the address.
type remoteAddr struct {
	net.Addr
	conn *keepingConn
}

func (c *keepingConn) RemoteAddr() net.Addr { return remoteAddr{c.Conn.RemoteAddr(), c} }

// TakeFiles returns, once, the files of the connection with that remote address.
// The caller must close them.
func TakeFiles(remote net.Addr) []*os.File {
	if addr, ok := remote.(remoteAddr); ok {
		return addr.conn.take()
	}
	return nil
}
