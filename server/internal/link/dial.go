package link

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/membership"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

const (
	firstRetry = 10 * time.Millisecond
	lastRetry  = 250 * time.Millisecond
	// connectFor is how long one attempt waits for TCP. The kernel's own
	// retries grow too far apart to notice a network that has healed.
	connectFor = 2 * time.Second
)

// need starts dialling a peer unless there is a link or one on its way. mu is
// held.
func (m *Mesh) need(rank int) *peer {
	p := m.peer(rank)
	if p.link == nil && !p.dialing {
		p.dialing = true
		m.spawn(func() { m.dial(p) })
	}
	return p
}

// dial tries until there is a link, whoever made it. The monitor decides when
// it has taken too long. It goes on after a failure, to pass on the cause.
func (m *Mesh) dial(p *peer) {
	settled := func() bool { return p.link != nil || p.informed || p.suspect }
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		err := m.dialOnce(p)
		m.mu.Lock()
		p.dialErr = err
		if errors.Is(err, syscall.ECONNREFUSED) && p.link == nil {
			m.absent(p, "refuses connections"+m.loopbackHint(p))
		}
		m.mu.Unlock()
		if m.until(pause, settled) || m.ctx.Err() != nil {
			return
		}
	}
}

func (m *Mesh) loopbackHint(p *peer) string {
	onLoopback := func(rank int) bool {
		addr, err := netip.ParseAddrPort(m.cfg.Members[rank].Addr)
		return err == nil && addr.Addr().IsLoopback()
	}
	if onLoopback(p.rank) && !onLoopback(m.cfg.Rank) {
		return " (if it is on another host, set its RANKMESH_ADVERTISE)"
	}
	return ""
}

// absent notes that a peer is no longer there. Once ranks have begun to leave,
// it may be one whose goodbye has not come this far, or that hung up just as
// it was dialled, so only a call that needs it fails. mu is held.
func (m *Mesh) absent(p *peer, how string) {
	if len(m.goodbyes) == 0 && m.goodbye == nil && m.Err() == nil {
		m.lose(p, "%s", how)
	}
	p.gone, p.informed = how, true
	m.endStreams(p)
}

// endStreams ends a peer's streams that were never opened. mu is held.
func (m *Mesh) endStreams(p *peer) {
	for _, c := range m.channels {
		if s := c.streams[p.rank]; s != nil && !s.reading {
			s.end()
		}
		c.Wake()
	}
	m.notify()
}

// connect returns a gRPC client with exactly one connection. TCP is dialled
// here, since gRPC would hide whether the address refused.
func connect(ctx context.Context, addr string, creds credentials.TransportCredentials) (*grpc.ClientConn, func(), error) {
	dialer := net.Dialer{Timeout: connectFor}
	tcp, err := dialer.DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, nil, err
	}
	once := make(chan net.Conn, 1)
	once <- tcp
	client, err := grpc.NewClient("passthrough:///"+addr, append(wire.DialOptions(),
		grpc.WithTransportCredentials(creds),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			select {
			case c := <-once:
				return c, nil
			default:
				return nil, errors.New("the connection was closed")
			}
		}))...)
	if err != nil {
		return nil, nil, errors.Join(err, tcp.Close())
	}
	return client, func() { _, _ = tcp.Close(), client.Close() }, nil
}

func (m *Mesh) dialOnce(p *peer) error {
	them := m.cfg.Members[p.rank]
	client, hangUp, err := connect(m.ctx, them.Addr, m.cfg.Credentials)
	if err != nil {
		return err
	}
	l := &link{mesh: m, peer: p, client: client}
	l.ctx, l.cancel = context.WithCancel(m.ctx)
	kept := false
	defer func() {
		if !kept {
			l.cancel()
			hangUp()
		}
	}()

	hello := &pb.Hello{
		Version: version, Run: m.cfg.Run, Epoch: m.cfg.Epoch, FromRank: int32(m.cfg.Rank),
		FromIncarnation: m.cfg.Members[m.cfg.Rank].Incarnation, ToIncarnation: them.Incarnation,
	}
	hello.Proof = prove(m.cfg.Secret, roleDialler, hello)
	control, err := pb.NewPeerServiceClient(client).Control(l.ctx)
	if err != nil {
		return err
	}
	m.mu.Lock()
	if p.link == nil && p.dialErr == nil {
		p.silent = 0 // it has completed a handshake, and has not been failing them
	}
	m.mu.Unlock()
	_ = control.Send(&pb.Signal{Kind: &pb.Signal_Hello{Hello: hello}}) // Recv gives the reason for any failure
	reply, err := control.Recv()
	if err != nil {
		return err
	}
	l.control, l.conn = control, wire.ConnOf(control.Context())

	m.mu.Lock()
	defer m.mu.Unlock()
	kept, err = m.welcomed(l, hello, reply.GetWelcome())
	return err
}

// welcomed acts on the answer to a hello, and reports whether l is now the
// link. mu is held.
func (m *Mesh) welcomed(l *link, hello *pb.Hello, w *pb.Welcome) (bool, error) {
	p := l.peer
	if p.link != nil || m.closed {
		return false, nil
	}
	switch w.GetAnswer() {
	case pb.Welcome_ANSWER_ACCEPTED:
		if !hmac.Equal(w.GetProof(), prove(m.cfg.Secret, roleAcceptor, hello)) {
			return false, errors.New("it does not have the run's secret")
		}
		m.establish(l)
		return true, nil
	case pb.Welcome_ANSWER_CROSSED, pb.Welcome_ANSWER_EARLY:
		p.silent = 0
	case pb.Welcome_ANSWER_OVER:
		if w.GetCause() != nil {
			m.adopt(w.GetCause())
		}
		m.absent(p, "has left the epoch")
	case pb.Welcome_ANSWER_STRANGER:
		m.absent(p, fmt.Sprintf("is not there: another process, named %q, answers at that address "+
			"(if the rank is alive, its RANKMESH_ADVERTISE is wrong)", w.GetName()))
	default:
		return false, fmt.Errorf("it answered the hello with %v", w.GetAnswer())
	}
	return false, nil
}

// Identify asks whether a member's process still answers at its address. The
// credentials are as in [Config].
func Identify(ctx context.Context, member membership.Member, creds credentials.TransportCredentials) membership.Presence {
	// A dying process may accept a connection and then drop it.
	for range 3 {
		client, hangUp, err := connect(ctx, member.Addr, creds)
		if errors.Is(err, syscall.ECONNREFUSED) {
			return membership.Gone
		} else if err != nil {
			break
		}
		reply, err := pb.NewPeerServiceClient(client).Identify(ctx, &pb.IdentifyRequest{Incarnation: member.Incarnation})
		hangUp()
		switch {
		case err != nil:
		case reply.GetSame():
			return membership.Present
		default:
			return membership.Gone
		}
	}
	return membership.Unknown
}
