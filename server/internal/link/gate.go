package link

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/server/internal/wire"
)

// version is the link protocol's.
const version = 1

const (
	// helloWithin bounds how long a stream may stay anonymous.
	helloWithin = 10 * time.Second

	roleDialler  = "dialler"
	roleAcceptor = "acceptor"
)

// prove shows knowledge of the secret without sending it.
func prove(secret []byte, role string, h *pb.Hello) []byte {
	mac := hmac.New(sha256.New, secret)
	_, _ = fmt.Fprintf(mac, "%s %d %q %d %d %d %d", role,
		h.GetVersion(), h.GetRun(), h.GetEpoch(), h.GetFromRank(), h.GetFromIncarnation(), h.GetToIncarnation())
	return mac.Sum(nil)
}

// A Gate serves PeerService for one process, and admits the links of its
// current epoch.
type Gate struct {
	pb.UnimplementedPeerServiceServer

	name        string
	incarnation uint64
	hold        time.Duration

	mu      sync.Mutex
	mesh    *Mesh
	before  *Mesh         // the epoch before, for the cause of its end
	entered chan struct{} // closed and replaced by Enter
	links   map[*wire.Conn]*link
}

// NewGate returns the gate of a process.
func NewGate(name string, incarnation uint64, timeout time.Duration) *Gate {
	return &Gate{
		name: name, incarnation: incarnation, hold: timeout / beatsPerTimeout,
		entered: make(chan struct{}), links: map[*wire.Conn]*link{},
	}
}

// Enter makes m the current epoch.
func (g *Gate) Enter(m *Mesh) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.before, g.mesh = g.mesh, m
	close(g.entered)
	g.entered = make(chan struct{})
}

// Identify implements PeerService.
func (g *Gate) Identify(_ context.Context, r *pb.IdentifyRequest) (*pb.IdentifyResponse, error) {
	return &pb.IdentifyResponse{Same: r.GetIncarnation() == g.incarnation}, nil
}

// Control implements PeerService.
func (g *Gate) Control(stream pb.PeerService_ControlServer) error {
	ctx := stream.Context()
	var first pb.Signal
	if err := receiveFirst(stream, &first); err != nil {
		return err
	}
	hello, conn := first.GetHello(), wire.ConnOf(ctx)
	if hello == nil || conn == nil {
		return status.Error(codes.InvalidArgument, "a control stream begins with a hello")
	}
	if hello.GetVersion() < version {
		return status.Errorf(codes.FailedPrecondition, "protocol version %d is unknown here; this rank speaks %d", hello.GetVersion(), version)
	}
	m, refusal, err := g.meshFor(ctx, hello)
	if err != nil {
		return err
	}
	if refusal != nil {
		return stream.Send(welcome(refusal))
	}

	l := &link{mesh: m, conn: conn, control: stream}
	l.ctx, l.cancel = context.WithCancel(m.ctx)
	defer l.cancel()
	if !g.register(l) {
		return status.Error(codes.AlreadyExists, "this connection has a control stream already")
	}
	defer g.unregister(l)
	if refusal := m.admit(l, hello); refusal != nil {
		return stream.Send(welcome(refusal))
	}
	<-l.ctx.Done()
	return status.Error(codes.Unavailable, "the link is closed")
}

func welcome(w *pb.Welcome) *pb.Signal {
	w.Version = version
	return &pb.Signal{Kind: &pb.Signal_Welcome{Welcome: w}}
}

// receiveFirst reads a stream's first message, or gives up on it. The read
// ends when the handler returns.
func receiveFirst(stream messages, into any) error {
	done := make(chan error, 1)
	go func() { done <- stream.RecvMsg(into) }()
	timer := time.NewTimer(helloWithin)
	defer timer.Stop()
	select {
	case err := <-done:
		return err
	case <-timer.C:
		return status.Errorf(codes.DeadlineExceeded, "no first message within %v", helloWithin)
	}
}

// meshFor returns the epoch that a hello is for, or the answer that turns it
// away. A hello that comes early is held for a moment, since this rank is
// probably just reading the same record.
func (g *Gate) meshFor(ctx context.Context, h *pb.Hello) (*Mesh, *pb.Welcome, error) {
	if h.GetToIncarnation() != g.incarnation {
		return nil, &pb.Welcome{Answer: pb.Welcome_ANSWER_STRANGER, Name: g.name}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, g.hold)
	defer cancel()
	for {
		g.mu.Lock()
		m, before, entered := g.mesh, g.before, g.entered
		g.mu.Unlock()
		if m != nil && (m.cfg.Epoch >= h.GetEpoch() || m.cfg.Run != h.GetRun()) {
			if before != nil && before.cfg.Epoch == h.GetEpoch() && before.cfg.Run == h.GetRun() {
				m = before
			}
			return m.vet(h)
		}
		select {
		case <-entered:
		case <-ctx.Done():
			return nil, &pb.Welcome{Answer: pb.Welcome_ANSWER_EARLY}, nil
		}
	}
}

func (m *Mesh) vet(h *pb.Hello) (*Mesh, *pb.Welcome, error) {
	if h.GetRun() != m.cfg.Run || !hmac.Equal(h.GetProof(), prove(m.cfg.Secret, roleDialler, h)) {
		return nil, nil, status.Error(codes.PermissionDenied, "the hello is not from this job's run")
	}
	if h.GetEpoch() != m.cfg.Epoch {
		return nil, &pb.Welcome{Answer: pb.Welcome_ANSWER_OVER}, nil
	}
	from := h.GetFromRank()
	if !m.isRank(from) || int(from) == m.cfg.Rank || m.cfg.Members[from].Incarnation != h.GetFromIncarnation() {
		return nil, nil, status.Errorf(codes.PermissionDenied, "the hello is not from a member of epoch %d", m.cfg.Epoch)
	}
	return m, nil, nil
}

// admit makes l the link to the hello's sender, or says why not. When two
// ranks dial each other, the lower rank's connection wins.
func (m *Mesh) admit(l *link, h *pb.Hello) *pb.Welcome {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return &pb.Welcome{Answer: pb.Welcome_ANSWER_OVER, Cause: m.abort}
	}
	l.peer = m.peer(int(h.GetFromRank()))
	if l.peer.link != nil || l.peer.dialing && m.cfg.Rank < l.peer.rank {
		l.peer.silent = 0
		return &pb.Welcome{Answer: pb.Welcome_ANSWER_CROSSED}
	}
	l.outbox = []*pb.Signal{welcome(&pb.Welcome{Answer: pb.Welcome_ANSWER_ACCEPTED, Proof: prove(m.cfg.Secret, roleAcceptor, h)})}
	m.establish(l)
	wire.Signal(l.posted)
	return nil
}

func (g *Gate) register(l *link) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.links[l.conn] != nil {
		return false
	}
	g.links[l.conn] = l
	return true
}

func (g *Gate) unregister(l *link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.links, l.conn)
}

// Data implements PeerService.
func (g *Gate) Data(stream pb.PeerService_DataServer) error {
	g.mu.Lock()
	l := g.links[wire.ConnOf(stream.Context())]
	g.mu.Unlock()
	if l == nil {
		return status.Error(codes.PermissionDenied, "this connection carries no link")
	}
	var first pb.Chunk
	if err := receiveFirst(stream, &first); err != nil {
		return err
	}
	return l.serveData(stream, first.GetSequence())
}
