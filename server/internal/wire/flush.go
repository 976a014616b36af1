package wire

import "net"

// flush sends all that is held. It blocks, if at all, without holding mu.
func (c *Conn) flush() error {
	var err error
	switch {
	case !c.socket.power.Wait():
		err = net.ErrClosed
	case c.writeHeld != nil:
		err = c.socket.raw.Write(c.writeHeld)
	default:
		err = c.socket.batch(c.writeThrough)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
	}
	return c.err
}

// reopenWindow sends a WINDOW_UPDATE. By itself one costs as much as a small
// message, so it waits for the next frames or the next update. It never goes
// among a chunk's frames, where it would spoil the peer's guess at their places.
func (c *Conn) reopenWindow(frame []byte) error {
	if c.updates = append(c.updates, frame...); len(c.updates) == len(frame) && !c.updateHeld {
		return nil
	}
	if !c.socket.power.Wait() {
		return net.ErrClosed
	}
	_, err := c.Conn.Write(c.updates)
	c.updates = c.updates[:0]
	return err
}

// writeSome writes what the socket has room for, and reports whether that was
// all.
func (c *Conn) writeSome(fd uintptr) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	unsent, err := c.socket.writeSome(fd, c.held[c.first:])
	switch c.first = len(c.held) - len(unsent); {
	case err != nil:
		c.err = err
	case len(unsent) > 0:
		return false
	default:
		c.finish()
	}
	return true
}

// writeThrough passes what is held through TLS, or to a connection that offers
// no vectored write, in full records.
func (c *Conn) writeThrough() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	buffer := pool{}.Get(frameSize)
	defer pool{}.Put(buffer)
	record, used := *buffer, 0
	for i, p := range c.held {
		for len(p) > 0 {
			n := copy(record[used:], p)
			p, used = p[n:], used+n
			if used == len(record) || len(p) == 0 && i == len(c.held)-1 {
				if _, err := c.Conn.Write(record[:used]); err != nil {
					return err
				}
				used = 0
			}
		}
	}
	c.finish()
	return nil
}

// finish returns the loans that have been read to their end.
func (c *Conn) finish() {
	for _, l := range c.usedUp {
		l.receipts.add()
	}
	c.spent = append(c.spent, c.usedUp...)
	c.usedUp, c.held = reset(c.usedUp), reset(c.held)
	c.first, c.own, c.ownAt, c.updateHeld = 0, c.own[:0], -1, false
}
