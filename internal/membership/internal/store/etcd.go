package store

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
)

// Access says how to reach etcd.
type Access struct {
	Endpoints      []string
	Credentials    credentials.TransportCredentials
	User, Password string
}

type etcd struct {
	client *clientv3.Client
	cancel context.CancelFunc
	// reason is gRPC's account of the last failure. The etcd client reduces
	// it to "context deadline exceeded".
	reason atomic.Pointer[string]
}

// Dial returns a store on etcd. It touches the network only to log in.
func Dial(ctx context.Context, a Access) (Store, error) {
	life, cancel := context.WithCancel(context.WithoutCancel(ctx))
	e := &etcd{cancel: cancel}
	options := []grpc.DialOption{
		grpc.WithNoProxy(),
		grpc.WithChainUnaryInterceptor(e.noteReason),
		// gRPC's own back-off would outlast a lease.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
			MinConnectTimeout: 5 * time.Second,
		}),
	}
	if a.Credentials != nil {
		options = append(options, grpc.WithTransportCredentials(a.Credentials))
	}
	stop := context.AfterFunc(ctx, cancel)
	client, err := clientv3.New(clientv3.Config{
		Context: life, Endpoints: a.Endpoints, Username: a.User, Password: a.Password,
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: 5 * time.Second,
		DialOptions: options, Logger: zap.NewNop(),
	})
	if !stop() && err == nil {
		err = errors.Join(ctx.Err(), client.Close())
	}
	if err != nil {
		cancel()
		return nil, e.explain(err)
	}
	e.client = client
	return e, nil
}

func (e *etcd) noteReason(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, cc, opts...)
	if err == nil {
		e.reason.Store(nil)
	} else if reason := status.Convert(err).Message(); ctx.Err() == nil || reason != ctx.Err().Error() {
		e.reason.Store(&reason)
	}
	return err
}

func (e *etcd) explain(err error) error {
	switch {
	case errors.Is(err, rpctypes.ErrLeaseNotFound):
		return ErrNoLease
	case errors.Is(err, rpctypes.ErrAuthFailed), errors.Is(err, rpctypes.ErrPermissionDenied), errors.Is(err, rpctypes.ErrUserEmpty):
		return fmt.Errorf("%w: %w", ErrDenied, err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		if reason := e.reason.Load(); reason != nil {
			return errors.New(*reason)
		}
		return errors.New("no answer")
	}
	return err
}

func fromEtcd(kv *mvccpb.KeyValue) KV {
	return KV{Key: string(kv.Key), Value: kv.Value, Revision: kv.ModRevision, Writes: kv.Version, Lease: kv.Lease}
}

func (e *etcd) List(ctx context.Context, prefix string) ([]KV, int64, error) {
	r, err := e.client.Get(ctx, prefix, clientv3.WithPrefix())
	if err != nil {
		return nil, 0, e.explain(err)
	}
	kvs := make([]KV, len(r.Kvs))
	for i, kv := range r.Kvs {
		kvs[i] = fromEtcd(kv)
	}
	return kvs, r.Header.Revision, nil
}

func (e *etcd) Watch(ctx context.Context, prefix string, after int64, changed func([]KV)) error {
	// A stream of its own, because an old one keeps an expired login token.
	w := clientv3.NewWatcher(e.client)
	defer func() { _ = w.Close() }() // it only repeats why the watch ended
	for r := range w.Watch(clientv3.WithRequireLeader(ctx), prefix, clientv3.WithPrefix(), clientv3.WithRev(after+1)) {
		if err := r.Err(); err != nil {
			return e.explain(err)
		}
		kvs := make([]KV, len(r.Events))
		for i, event := range r.Events {
			if kvs[i] = fromEtcd(event.Kv); event.Type == clientv3.EventTypeDelete {
				kvs[i].Revision = 0
			}
		}
		changed(kvs)
	}
	return errors.New("the watch ended")
}

func (e *etcd) Commit(ctx context.Context, t Txn) (bool, KV, error) {
	var conds []clientv3.Cmp
	for _, c := range t.If {
		if c.Lease != 0 {
			conds = append(conds, clientv3.Compare(clientv3.LeaseValue(c.Key), "=", c.Lease))
		} else {
			conds = append(conds, clientv3.Compare(clientv3.ModRevision(c.Key), "=", c.Revision))
		}
	}
	var ops []clientv3.Op
	for _, o := range t.Then {
		if o.Value == nil {
			ops = append(ops, clientv3.OpDelete(o.Key))
		} else {
			ops = append(ops, clientv3.OpPut(o.Key, string(o.Value), clientv3.WithLease(clientv3.LeaseID(o.Lease))))
		}
	}
	read := clientv3.OpGet(t.Read)
	r, err := e.client.Txn(ctx).If(conds...).Then(append(ops, read)...).Else(read).Commit()
	if err != nil {
		return false, KV{}, e.explain(err)
	}
	if kvs := r.Responses[len(r.Responses)-1].GetResponseRange().GetKvs(); len(kvs) > 0 {
		return r.Succeeded, fromEtcd(kvs[0]), nil
	}
	return r.Succeeded, KV{Key: t.Read}, nil
}

func (e *etcd) Grant(ctx context.Context, ttl time.Duration) (int64, error) {
	r, err := e.client.Grant(ctx, int64((ttl+time.Second-1)/time.Second))
	if err != nil {
		return 0, e.explain(err)
	}
	return int64(r.ID), nil
}

// Renew opens a stream each time, so that it never sits on a dead member.
func (e *etcd) Renew(ctx context.Context, lease int64) error {
	_, err := e.client.KeepAliveOnce(ctx, clientv3.LeaseID(lease))
	return e.explain(err)
}

func (e *etcd) Revoke(ctx context.Context, lease int64) error {
	_, err := e.client.Revoke(ctx, clientv3.LeaseID(lease))
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return nil
	}
	return e.explain(err)
}

func (e *etcd) Close() {
	_ = e.client.Close() // it reports its own cancellation
	e.cancel()
}
