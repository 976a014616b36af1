package store

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rankmesh/rankmesh/internal/outage"
)

var errKilled = errors.New("the process was killed")

// Memory is a store shared by clients in one process. Its leases run out only
// while their owner is frozen or dead, so a busy machine cannot expire them.
type Memory struct {
	mu        sync.Mutex
	keys      map[string]KV
	history   []change // the latest changes, for watchers
	revision  int64
	compacted int64 // history is complete after this revision
	leases    map[int64]lease
	lastLease int64
	changed   chan struct{}
}

type change struct {
	revision int64
	kv       KV
}

type lease struct {
	expiry *time.Timer
	ttl    time.Duration
}

const historyLimit = 1024

// NewMemory returns an empty store.
func NewMemory() *Memory {
	return &Memory{keys: map[string]KV{}, leases: map[int64]lease{}, changed: make(chan struct{})}
}

// Client returns a connection that freezes and dies with a switch, which may be nil.
func (m *Memory) Client(power *outage.Switch) Store { return &memoryClient{m: m, power: power} }

func (m *Memory) wake() {
	close(m.changed)
	m.changed = make(chan struct{})
}

func (m *Memory) apply(ops []Op) {
	m.revision++
	for _, o := range ops {
		kv := KV{Key: o.Key}
		if o.Value == nil {
			delete(m.keys, o.Key)
		} else {
			kv = KV{Key: o.Key, Value: o.Value, Revision: m.revision, Writes: m.keys[o.Key].Writes + 1, Lease: o.Lease}
			m.keys[o.Key] = kv
		}
		m.history = append(m.history, change{m.revision, kv})
	}
	if len(m.history) > 2*historyLimit {
		m.compacted = m.history[historyLimit-1].revision
		m.history = slices.Delete(m.history, 0, historyLimit)
	}
	m.wake()
}

func (m *Memory) revoke(id int64) {
	if l, live := m.leases[id]; live {
		l.expiry.Stop()
	}
	delete(m.leases, id)
	var ops []Op
	for key, kv := range m.keys {
		if kv.Lease == id {
			ops = append(ops, Op{Key: key})
		}
	}
	m.apply(ops)
}

type memoryClient struct {
	m       *Memory
	power   *outage.Switch
	stalled atomic.Int64 // calls that the switch has held up or failed
}

// do runs f under the store's lock, once the client is running.
func (c *memoryClient) do(f func(*Memory) error) error {
	c.stalled.Add(1)
	if !c.power.Wait() {
		return errKilled
	}
	c.stalled.Add(-1)
	c.m.mu.Lock()
	defer c.m.mu.Unlock()
	return f(c.m)
}

func (c *memoryClient) expire(id int64) {
	c.m.mu.Lock()
	defer c.m.mu.Unlock()
	if l, live := c.m.leases[id]; live && c.stalled.Load() == 0 {
		l.expiry.Reset(l.ttl)
	} else if live {
		c.m.revoke(id)
	}
}

func (c *memoryClient) List(_ context.Context, prefix string) (kvs []KV, revision int64, err error) {
	err = c.do(func(m *Memory) error {
		for key, kv := range m.keys {
			if strings.HasPrefix(key, prefix) {
				kvs = append(kvs, kv)
			}
		}
		revision = m.revision
		return nil
	})
	return kvs, revision, err
}

func (c *memoryClient) Watch(ctx context.Context, prefix string, after int64, changed func([]KV)) error {
	for {
		var kvs []KV
		var next <-chan struct{}
		err := c.do(func(m *Memory) error {
			if after < m.compacted {
				return errors.New("the watch fell behind")
			}
			for _, h := range m.history {
				if h.revision > after && strings.HasPrefix(h.kv.Key, prefix) {
					kvs = append(kvs, h.kv)
				}
			}
			after, next = m.revision, m.changed
			return nil
		})
		if err != nil {
			return err
		}
		if len(kvs) > 0 {
			changed(kvs)
		}
		select {
		case <-next:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *memoryClient) Commit(_ context.Context, t Txn) (ok bool, read KV, err error) {
	err = c.do(func(m *Memory) error {
		ok = !slices.ContainsFunc(t.If, func(c Cond) bool {
			if c.Lease != 0 {
				return m.keys[c.Key].Lease != c.Lease
			}
			return m.keys[c.Key].Revision != c.Revision
		})
		if ok {
			for _, o := range t.Then {
				if _, live := m.leases[o.Lease]; o.Lease != 0 && !live {
					return ErrNoLease
				}
			}
			m.apply(t.Then)
		}
		read = m.keys[t.Read]
		return nil
	})
	return ok && err == nil, read, err
}

func (c *memoryClient) Grant(_ context.Context, ttl time.Duration) (id int64, err error) {
	err = c.do(func(m *Memory) error {
		m.lastLease++
		id = m.lastLease
		m.leases[id] = lease{time.AfterFunc(ttl, func() { c.expire(id) }), ttl}
		return nil
	})
	return id, err
}

func (c *memoryClient) Renew(_ context.Context, id int64) error {
	return c.do(func(m *Memory) error {
		l, live := m.leases[id]
		if !live {
			return ErrNoLease
		}
		l.expiry.Reset(l.ttl)
		return nil
	})
}

func (c *memoryClient) Revoke(_ context.Context, id int64) error {
	return c.do(func(m *Memory) error {
		m.revoke(id)
		return nil
	})
}

func (c *memoryClient) Close() {}
