package server

import (
	"context"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/server/internal/metrics"
)

// observe adds inspection, metrics and tracing to a rank that does not serve
// yet. In a world of one it has no host. What is not asked for adds no hook,
// and so costs calls nothing.
func (r *localRank) observe() error {
	if r.cfg.Tracer != nil {
		// First, so that the user's hooks find the span in their context.
		r.cfg.Hooks = append([]Hook{spanHook{r.cfg.Tracer}}, r.cfg.Hooks...)
	}
	if r.host == nil {
		return nil
	}
	go r.recorder.Run(r.ctx)
	inspect := inspector{rank: r}
	pb.RegisterInspectServiceServer(r.host.Registrar(), inspect)
	registry := r.host.Registry()
	if registry == nil {
		return nil
	}
	r.cfg.Hooks = append(r.cfg.Hooks, metricsHook{metrics.NewCalls(registry)})
	return registry.Register(metrics.State(inspect.status))
}

type metricsHook struct{ calls *metrics.Calls }

func (metricsHook) Begin(ctx context.Context, _ CallInfo) context.Context { return ctx }

func (h metricsHook) End(_ context.Context, call CallInfo, elapsed time.Duration, err error) {
	h.calls.Observe(call.Collective, call.Algorithm, call.SendBytes, call.RecvBytes, elapsed, err)
}

type spanHook struct{ tracer trace.Tracer }

// spanKey finds our span even if a later hook has started another.
type spanKey struct{}

func (h spanHook) Begin(ctx context.Context, call CallInfo) context.Context {
	// Samplers see only the attributes that a span starts with.
	ctx, span := h.tracer.Start(ctx, "rankmesh."+call.Collective, trace.WithAttributes(
		attribute.String("rankmesh.algorithm", call.Algorithm),
		attribute.String("rankmesh.label", utf8Text(call.Label)),
		attribute.String("rankmesh.type", utf8Text(call.Type)),
		attribute.String("rankmesh.op", utf8Text(call.Op)),
		attribute.Int64("rankmesh.epoch", call.Epoch),
		attribute.String("rankmesh.communicator", strconv.FormatUint(call.Comm, 10)),
		attribute.Int64("rankmesh.sequence", int64(call.Seq)),
		attribute.Int("rankmesh.rank", call.Rank),
		attribute.Int("rankmesh.size", call.Size),
		attribute.Int("rankmesh.send_bytes", call.SendBytes),
		attribute.Int("rankmesh.recv_bytes", call.RecvBytes),
	))
	return context.WithValue(ctx, spanKey{}, span)
}

func (spanHook) End(ctx context.Context, _ CallInfo, _ time.Duration, err error) {
	span, ok := ctx.Value(spanKey{}).(trace.Span)
	if !ok {
		return
	}
	if err != nil {
		span.RecordError(err)
		span.SetStatus(codes.Error, errorText(err))
	}
	span.End()
}
