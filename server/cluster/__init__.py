"""The application as Ray Serve replicas behind one address. Nothing else imports Ray.

Ray places, checks, restarts and routes. The ingress only tells it which conversation a request belongs to.
"""
